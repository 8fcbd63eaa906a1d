//! Every kernel surface. A call that selects among many operations has its ordinary ones listed here, and all the rest
//! are a surface, so that what a later kernel adds starts closed.

use super::build::{any_bit, beyond, is, is_not, masked, surface};
use super::{Surface, WHY_RARE_CALL, WHY_RARE_PROTOCOL};
use crate::profile::rules::GROUPS;
use crate::tables::Arch;
use libc::{EAFNOSUPPORT, EINVAL, ENOPROTOOPT, ENOSYS, ENOTTY, EOPNOTSUPP, EPROTONOSUPPORT};

/// Harmless, or narrowed by a surface on their arguments, and yet in no group.
pub(super) const UNGROUPED: &str = "fcntl ioctl prctl socketpair memfd_create splice tee openat2 get_mempolicy \
    set_mempolicy mbind set_mempolicy_home_node setxattr fsetxattr lsetxattr removexattr fremovexattr lremovexattr \
    setxattrat getxattrat listxattrat removexattrat futex_waitv futex_wait futex_wake futex_requeue sched_setparam \
    sched_setscheduler sched_setattr ioprio_get ioprio_set setgroups setfsuid setfsgid capset seccomp \
    landlock_create_ruleset landlock_add_rule landlock_restrict_self get_robust_list syncfs cachestat";

pub(super) fn all() -> Vec<Surface> {
    let mut all = whole_calls();
    all.push(rare_calls(&all));
    [requests(), sockets(), socket_options(), messages(), locks_and_clocks(), memory_and_files()]
        .into_iter()
        .for_each(|more| all.extend(more));
    (0..).zip(all).map(|(at, surface)| Surface { bit: 1 << at, ..surface }).collect()
}

/// Where no errno is named, no kernel is without the feature, and the profile's own stands for a lack of privilege.
fn whole_calls() -> Vec<Surface> {
    const NAMESPACES: &str =
        "CLONE_NEWUSER CLONE_NEWNS CLONE_NEWPID CLONE_NEWNET CLONE_NEWIPC CLONE_NEWUTS CLONE_NEWCGROUP";
    vec![
        surface("ptrace", "a tracer controls its target, and the kernel's tracing code is intricate").whole("ptrace"),
        surface("other-processes", "it reaches into other processes")
            .whole("process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp move_pages migrate_pages")
            .lacking(ENOSYS),
        surface("namespaces", "other namespaces open kernel code that is meant for root")
            .whole("unshare setns")
            .probed("syscall.clone_namespace", "clone", [any_bit("flags", NAMESPACES)]),
        surface("clone3", "its flags are in memory, where no filter can check them").whole("clone3"),
        surface("mounts", "mounts can uncover or replace what the sandbox shows").whole(
            "mount umount2 pivot_root chroot fsopen fsconfig fsmount fspick open_tree open_tree_attr move_mount \
             mount_setattr",
        ),
        surface("file-handles", "a file handle bypasses paths")
            .whole("name_to_handle_at open_by_handle_at")
            .lacking(ENOSYS),
        surface("io-uring", "operations on a ring bypass the filter")
            .whole("io_uring_setup io_uring_enter io_uring_register")
            .lacking(ENOSYS),
        surface("bpf", "it loads code into the kernel").whole("bpf").lacking(ENOSYS),
        surface("modules", "it loads code into the kernel").whole("init_module finit_module delete_module").lacking(ENOSYS),
        surface("perf", "counters are side channels, and a frequent source of kernel bugs")
            .whole("perf_event_open")
            .lacking(ENOSYS),
        surface("userfaultfd", "stalling the kernel on a page fault makes races easy to win")
            .whole("userfaultfd")
            .lacking(ENOSYS),
        surface("keyrings", "keyrings are shared across namespaces").whole("keyctl add_key request_key").lacking(ENOSYS),
        surface("fanotify", "it watches the host's file activity").whole("fanotify_init fanotify_mark").lacking(ENOSYS),
        surface("uncounted-memory", "it holds memory that no ceiling counts")
            .whole("vmsplice memfd_secret")
            .lacking(ENOSYS),
        surface("ldt", "segment tables have been a route to kernel exploits").whole("modify_ldt").lacking(ENOSYS),
        surface("kernel-log", "the kernel's log tells of the host and of kernel addresses").whole("syslog"),
        surface("administration", "it administers the machine").whole(
            "kexec_load kexec_file_load reboot swapon swapoff acct clock_settime settimeofday sethostname \
             setdomainname iopl ioperm quotactl quotactl_fd vhangup",
        ),
    ]
}

/// Each syscall that is not known to be ordinary, so that a new one starts closed.
fn rare_calls(named: &[Surface]) -> Surface {
    let grouped = GROUPS.values().flat_map(|group| &group.rules).map(|(name, _)| *name);
    let named = named.iter().flat_map(|surface| &surface.parts).map(|part| part.syscall);
    let known = std::collections::BTreeSet::from_iter(grouped.chain(named).chain(UNGROUPED.split(' ')));
    let rest = Arch::NATIVE.syscalls().map(|(_, name)| name).filter(|name| !known.contains(name));
    rest.fold(surface("rare-calls", WHY_RARE_CALL), Surface::whole).lacking(ENOSYS)
}

fn requests() -> Vec<Surface> {
    const IOCTLS: &str = "TCGETS TCSETS TCSETSW TCSETSF TCGETS2 TCSETS2 TCSETSW2 TCSETSF2 TCFLSH TCSBRK TCXONC TIOCSCTTY \
        TIOCNOTTY TIOCGPGRP TIOCSPGRP TIOCGSID TIOCOUTQ TIOCGWINSZ TIOCSWINSZ TIOCGETD TIOCGPTN TIOCSPTLCK TIOCGPTPEER \
        FIONREAD FIONBIO FIONCLEX FIOCLEX FIOASYNC FICLONE FICLONERANGE FS_IOC_GETFLAGS FS_IOC_FIEMAP SIOCATMARK \
        SIOCGIFNAME SIOCGIFCONF SIOCGIFFLAGS SIOCGIFADDR SIOCGIFBRDADDR SIOCGIFNETMASK SIOCGIFMTU SIOCGIFHWADDR \
        SIOCGIFINDEX";
    const FCNTLS: &str = "F_DUPFD F_GETFD F_SETFD F_GETFL F_SETFL F_GETLK F_SETLK F_SETLKW F_SETOWN F_GETOWN F_SETSIG \
        F_GETSIG F_SETOWN_EX F_GETOWN_EX F_OFD_GETLK F_OFD_SETLK F_OFD_SETLKW F_GETLEASE F_DUPFD_QUERY F_DUPFD_CLOEXEC \
        F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS F_GET_SEALS F_GETDELEG";
    const PRCTLS: &str = "PR_SET_PDEATHSIG PR_GET_PDEATHSIG PR_GET_DUMPABLE PR_GET_KEEPCAPS PR_SET_KEEPCAPS PR_SET_NAME \
        PR_GET_NAME PR_GET_SECCOMP PR_SET_SECCOMP PR_CAPBSET_READ PR_CAPBSET_DROP PR_GET_SECUREBITS PR_SET_SECUREBITS \
        PR_SET_TIMERSLACK PR_GET_TIMERSLACK PR_SET_CHILD_SUBREAPER PR_GET_CHILD_SUBREAPER PR_SET_NO_NEW_PRIVS \
        PR_GET_NO_NEW_PRIVS PR_GET_TID_ADDRESS PR_SET_THP_DISABLE PR_GET_THP_DISABLE PR_CAP_AMBIENT PR_SET_PTRACER \
        PR_SET_VMA PR_SVE_GET_VL PR_GET_AUXV";
    const LEASES: &str = "F_SETLEASE F_SETDELEG";
    vec![
        surface("terminal-injection", "it types into the caller's terminal")
            .probed("terminal.inject", "ioctl", [is("request", "TIOCSTI")])
            .probed("terminal.console", "ioctl", [is("request", "TIOCLINUX")]),
        surface(
            "ioctl-requests",
            "each driver and filesystem has requests of its own, and some load a module",
        )
        .part("ioctl", [is_not("request", &[IOCTLS, "TIOCSTI TIOCLINUX"])])
        .lacking(ENOTTY),
        surface("leases", "it stalls every other process that opens the file").probed(
            "syscall.lease",
            "fcntl",
            [is("cmd", LEASES)],
        ),
        surface("fcntl-commands", "these watch the host's folders, or are new and little tested")
            .part("fcntl", [is_not("cmd", &[FCNTLS, LEASES])])
            .lacking(EINVAL),
        surface("undumpable", "it hides the process's descriptors from the supervisor").probed(
            "syscall.undumpable",
            "prctl",
            [is("option", "PR_SET_DUMPABLE")],
        ),
        surface("prctl-options", "these change how the kernel schedules, maps and intercepts the process")
            .part("prctl", [is_not("option", &[PRCTLS, "PR_SET_DUMPABLE"])])
            .lacking(EINVAL),
    ]
}

fn sockets() -> Vec<Surface> {
    let (inet, kind) = (|| is("domain", "AF_INET AF_INET6"), |test| masked("SOCK_TYPE_MASK", test));
    let usual = || kind(is("type", "SOCK_STREAM SOCK_DGRAM"));
    vec![
        surface("netlink", "it configures the kernel's networking, a frequent source of exploits")
            .probed("socket.netlink", "socket", [is("domain", "AF_NETLINK")])
            .lacking(EAFNOSUPPORT),
        surface("raw-sockets", "it reads and forges raw packets")
            .probed("socket.packet", "socket", [is("domain", "AF_PACKET")])
            .probed("socket.raw", "socket", [is("domain", "AF_INET"), kind(is("type", "SOCK_RAW"))])
            .probed("socket.raw6", "socket", [is("domain", "AF_INET6"), kind(is("type", "SOCK_RAW"))]),
        surface("vsock", "it reaches the hypervisor from any network namespace")
            .probed("socket.vsock", "socket", [is("domain", "AF_VSOCK")])
            .lacking(EAFNOSUPPORT),
        surface("socket-families", WHY_RARE_PROTOCOL)
            .part("socket", [is_not("domain", &["AF_UNIX AF_INET AF_INET6 AF_NETLINK AF_PACKET AF_VSOCK"])])
            .part("socketpair", [is_not("domain", &["AF_UNIX"])])
            .lacking(EAFNOSUPPORT),
        surface("ip-protocols", WHY_RARE_PROTOCOL)
            .probed(
                "socket.protocol",
                "socket",
                [inet(), usual(), is_not("protocol", &["IPPROTO_IP IPPROTO_TCP IPPROTO_UDP"])],
            )
            .probed(
                "socket.protocol",
                "socket",
                [inet(), kind(is_not("type", &["SOCK_STREAM SOCK_DGRAM SOCK_RAW"]))],
            )
            .lacking(EPROTONOSUPPORT),
    ]
}

fn socket_options() -> Vec<Surface> {
    const BOTH: &str = "setsockopt getsockopt";
    const SOCKET: &str = "SO_DEBUG SO_REUSEADDR SO_TYPE SO_ERROR SO_DONTROUTE SO_BROADCAST SO_SNDBUF SO_RCVBUF SO_KEEPALIVE \
        SO_OOBINLINE SO_LINGER SO_REUSEPORT SO_PASSCRED SO_PEERCRED SO_RCVLOWAT SO_SNDLOWAT SO_RCVTIMEO SO_SNDTIMEO \
        SO_ACCEPTCONN SO_PEERSEC SO_PROTOCOL SO_DOMAIN SO_INCOMING_NAPI_ID";
    const TCP: &str = "TCP_NODELAY TCP_MAXSEG TCP_CORK TCP_KEEPIDLE TCP_KEEPINTVL TCP_KEEPCNT TCP_DEFER_ACCEPT TCP_INFO \
        TCP_QUICKACK TCP_USER_TIMEOUT TCP_NOTSENT_LOWAT";
    const IP: &str = "IP_TOS IP_TTL IP_PKTINFO IP_MTU_DISCOVER IP_RECVERR IP_MTU IP_BIND_ADDRESS_NO_PORT IP_MULTICAST_TTL \
        IP_MULTICAST_LOOP IP_MULTICAST_ALL";
    const IPV6: &str = "IPV6_UNICAST_HOPS IPV6_MULTICAST_HOPS IPV6_MULTICAST_LOOP IPV6_MTU_DISCOVER IPV6_RECVERR IPV6_V6ONLY \
        IPV6_MULTICAST_ALL IPV6_RECVPKTINFO IPV6_TCLASS";
    const FILTERS: &str = "SO_ATTACH_FILTER SO_DETACH_FILTER SO_LOCK_FILTER SO_ATTACH_BPF SO_ATTACH_REUSEPORT_CBPF \
        SO_ATTACH_REUSEPORT_EBPF SO_DETACH_REUSEPORT_BPF";
    const IP_HEADERS: &str = "IP_HDRINCL IP_OPTIONS IP_RECVOPTS IP_RETOPTS";
    const IPV6_HEADERS: &str = "IPV6_2292PKTOPTIONS IPV6_HOPOPTS IPV6_RTHDRDSTOPTS IPV6_RTHDR IPV6_DSTOPTS";
    const GROUPS: &str = "MCAST_JOIN_GROUP MCAST_BLOCK_SOURCE MCAST_UNBLOCK_SOURCE MCAST_LEAVE_GROUP MCAST_JOIN_SOURCE_GROUP \
        MCAST_LEAVE_SOURCE_GROUP MCAST_MSFILTER";
    const IP_GROUPS: &str = "IP_MULTICAST_IF IP_ADD_MEMBERSHIP IP_DROP_MEMBERSHIP IP_UNBLOCK_SOURCE IP_BLOCK_SOURCE \
        IP_ADD_SOURCE_MEMBERSHIP IP_DROP_SOURCE_MEMBERSHIP IP_MSFILTER";
    const IPV6_GROUPS: &str = "IPV6_MULTICAST_IF IPV6_ADD_MEMBERSHIP IPV6_DROP_MEMBERSHIP";
    let named = |level, options| [is("level", level), is("optname", options)];
    let other = |level, known: &[&'static str]| [is("level", level), is_not("optname", known)];
    let all = [
        surface("socket-filters", "it has the kernel compile and run the program's own BPF")
            .part(BOTH, named("SOL_SOCKET", FILTERS)),
        surface("tcp-ulp", "it loads a module, such as TLS, and puts it under a live connection")
            .part(BOTH, named("SOL_TCP", "TCP_ULP"))
            .part(BOTH, [is("level", "SOL_TLS")])
            // OpenSSL 3 asks for "tls", with its NUL, on every socket.
            .routine("setsockopt", [is("level", "SOL_TCP"), is("optname", "TCP_ULP"), is("optlen", "4")]),
        surface(
            "udp-encapsulation",
            "it hands packets to the kernel's tunnels, and has it split and join them",
        )
        .part(BOTH, [is("level", "SOL_UDP")]),
        surface("ip-options", "it has the kernel parse headers that the program has made up")
            .part(BOTH, named("SOL_IP", IP_HEADERS))
            .part(BOTH, named("SOL_IPV6", IPV6_HEADERS)),
        surface("multicast", "the kernel's lists of groups and sources have often been freed too early")
            .part(BOTH, named("SOL_IP", IP_GROUPS))
            .part(BOTH, named("SOL_IP", GROUPS))
            .part(BOTH, named("SOL_IPV6", IPV6_GROUPS))
            .part(BOTH, named("SOL_IPV6", GROUPS)),
        surface("socket-options", "there are hundreds, among them the firewall's, and some load a module")
            .part(BOTH, other("SOL_SOCKET", &[SOCKET, FILTERS]))
            .part(BOTH, other("SOL_TCP", &[TCP, "TCP_ULP"]))
            .part(BOTH, other("SOL_IP", &[IP, IP_HEADERS, IP_GROUPS, GROUPS]))
            .part(BOTH, other("SOL_IPV6", &[IPV6, IPV6_HEADERS, IPV6_GROUPS, GROUPS]))
            .part(BOTH, [is_not("level", &["SOL_SOCKET SOL_TCP SOL_IP SOL_IPV6 SOL_UDP SOL_TLS"])]),
    ];
    all.map(|surface| surface.lacking(ENOPROTOOPT)).into()
}

fn messages() -> Vec<Surface> {
    const CALLS: &str = "sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg";
    const FLAGS: &str = "MSG_PEEK MSG_DONTROUTE MSG_CTRUNC MSG_TRUNC MSG_DONTWAIT MSG_EOR MSG_WAITALL MSG_CONFIRM \
        MSG_NOSIGNAL MSG_MORE MSG_WAITFORONE MSG_CMSG_CLOEXEC";
    vec![
        surface("out-of-band", "urgent data on unix sockets has led out of a browser's sandbox")
            .part(CALLS, [any_bit("flags", "MSG_OOB")])
            .lacking(EOPNOTSUPP),
        surface(
            "message-flags",
            "these connect without `connect`, lend pages to the network and read its error queue",
        )
        .part(CALLS, [beyond("flags", &[FLAGS, "MSG_OOB"])])
        .lacking(EOPNOTSUPP),
    ]
}

fn locks_and_clocks() -> Vec<Surface> {
    const FUTEXES: &str = "FUTEX_WAIT FUTEX_WAKE FUTEX_REQUEUE FUTEX_CMP_REQUEUE FUTEX_WAKE_OP FUTEX_WAIT_BITSET FUTEX_WAKE_BITSET";
    const PI: &str = "FUTEX_LOCK_PI FUTEX_UNLOCK_PI FUTEX_TRYLOCK_PI FUTEX_WAIT_REQUEUE_PI FUTEX_CMP_REQUEUE_PI FUTEX_LOCK_PI2";
    const TIMERS: &str = "timer_create timerfd_create clock_nanosleep";
    const CLOCKS: &str = "CLOCK_REALTIME CLOCK_MONOTONIC CLOCK_BOOTTIME";
    const CPU_CLOCKS: &str = "CLOCK_PROCESS_CPUTIME_ID CLOCK_THREAD_CPUTIME_ID";
    const READ_ONLY: &str = "CLOCK_MONOTONIC_RAW CLOCK_REALTIME_COARSE CLOCK_MONOTONIC_COARSE CLOCK_TAI";
    let command = |test| masked("FUTEX_CMD_MASK", test);
    // A negative id names the CPU clock of some process, or with 3 in its lowest bits a device's clock.
    let negative = |kinds| masked("0x80000003", is("clock", kinds));
    let fixed = |known: &[&'static str]| [masked("0x80000000", is("clock", "0")), is_not("clock", known)];
    vec![
        surface("futex-pi", "priority inheritance is intricate, and has given root to any program")
            .part("futex", [command(is("op", PI))])
            .lacking(ENOSYS),
        surface("futex-operations", "these are withdrawn, or newer than any C library needs")
            .part("futex", [command(is_not("op", &[FUTEXES, PI]))])
            .part(
                "futex",
                [
                    beyond("op", &["FUTEX_CMD_MASK FUTEX_PRIVATE_FLAG FUTEX_CLOCK_REALTIME"]),
                    command(is("op", FUTEXES)),
                ],
            )
            .lacking(ENOSYS),
        surface("cpu-timers", "timers on CPU time race with a process's exit, and have been exploited")
            .part("timer_create clock_nanosleep", [is("clock", CPU_CLOCKS)])
            .part("timer_create clock_nanosleep", [negative("0x80000000 0x80000001 0x80000002")])
            .part("setitimer", [is_not("which", &["ITIMER_REAL"])])
            .lacking(EINVAL),
        surface("rare-clocks", "these belong to devices, or wake the machine")
            .part(TIMERS, fixed(&[CLOCKS, CPU_CLOCKS]))
            .part("clock_gettime clock_getres", fixed(&[CLOCKS, CPU_CLOCKS, READ_ONLY]))
            .part("timer_create clock_nanosleep clock_gettime clock_getres", [negative("0x80000003")])
            .lacking(EINVAL),
    ]
}

fn memory_and_files() -> Vec<Surface> {
    /// With x86-64's two hints about the address, and the size of a huge page.
    const MAPPINGS: &str = "MAP_TYPE MAP_FIXED MAP_ANONYMOUS MAP_DENYWRITE MAP_EXECUTABLE MAP_LOCKED MAP_NORESERVE \
        MAP_POPULATE MAP_NONBLOCK MAP_STACK MAP_HUGETLB MAP_FIXED_NOREPLACE 0xc0 0xfc000000";
    const ADVICE: &str = "MADV_NORMAL MADV_RANDOM MADV_SEQUENTIAL MADV_WILLNEED MADV_DONTNEED MADV_FREE MADV_REMOVE \
        MADV_DONTFORK MADV_DOFORK MADV_HUGEPAGE MADV_NOHUGEPAGE MADV_DONTDUMP MADV_DODUMP MADV_WIPEONFORK \
        MADV_KEEPONFORK MADV_POPULATE_READ MADV_POPULATE_WRITE";
    vec![
        surface(
            "mapping-modes",
            "mappings that grow, or move and stay, have been a route to kernel exploits",
        )
        .part("mmap", [beyond("flags", &[MAPPINGS])])
        .part("mremap", [beyond("flags", &["MREMAP_MAYMOVE MREMAP_FIXED"])])
        .lacking(EINVAL),
        surface("memory-advice", "merging and evicting pages are side channels to the host")
            .part("madvise", [is_not("advice", &[ADVICE])])
            .routine("madvise", [])
            .lacking(EINVAL),
        surface(
            "protection-keys",
            "few programs need them, and they change how the kernel reads user memory",
        )
        .part("pkey_alloc pkey_free pkey_mprotect", [])
        // V8 asks for a key as it starts.
        .routine("pkey_alloc", [])
        .lacking(ENOSYS),
        surface(
            "fallocate-modes",
            "shifting and zeroing a file's extents is a filesystem's least tested code",
        )
        .part("fallocate", [beyond("mode", &["FALLOC_FL_KEEP_SIZE FALLOC_FL_PUNCH_HOLE"])])
        .lacking(EOPNOTSUPP),
        surface("watch-queues", "a pipe for the kernel's notifications has been written out of bounds")
            // O_NOTIFICATION_PIPE is this bit.
            .part("pipe2", [any_bit("flags", "O_EXCL")])
            .lacking(libc::ENOPKG),
        surface("device-nodes", "a device's node leads to its driver, and opening one can load a module")
            .part("mknod mknodat", [masked("S_IFMT", is_not("mode", &["0 S_IFREG S_IFIFO S_IFSOCK"]))]),
    ]
}
