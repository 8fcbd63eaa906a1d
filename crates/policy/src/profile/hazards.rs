//! What a profile should not allow without a reason. `verify` fails on these, and `learn` leaves them out.

use super::rules::GROUPS;
use crate::signatures::Width;
use crate::syscalls::{Condition, Test};
use crate::tables::Arch;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// Harmless, or narrowed by a hazard on their arguments, and yet in no group.
const UNGROUPED: &str = "fcntl ioctl prctl socketpair memfd_create splice tee openat2 get_mempolicy set_mempolicy \
    mbind set_mempolicy_home_node setxattr fsetxattr lsetxattr removexattr fremovexattr lremovexattr setxattrat \
    getxattrat listxattrat removexattrat futex_waitv futex_wait futex_wake futex_requeue sched_setparam \
    sched_setscheduler sched_setattr ioprio_get ioprio_set setgroups setfsuid setfsgid capset seccomp \
    landlock_create_ruleset landlock_add_rule landlock_restrict_self get_robust_list syncfs cachestat";

const REASONS: [(&str, &str); 16] = [
    ("ptrace", "a tracer controls its target, and the kernel's tracing code is intricate"),
    (
        "process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp move_pages migrate_pages",
        "it reaches into other processes",
    ),
    ("unshare setns", "other namespaces open kernel code that is meant for root"),
    ("clone3", "its flags are in memory, where no filter can check them"),
    (
        "mount umount2 pivot_root chroot fsopen fsconfig fsmount fspick open_tree open_tree_attr move_mount mount_setattr",
        "mounts can uncover or replace what the sandbox shows",
    ),
    ("name_to_handle_at open_by_handle_at", "a file handle bypasses paths"),
    ("io_uring_setup io_uring_enter io_uring_register", "operations on a ring bypass the filter"),
    ("bpf init_module finit_module", "it loads code into the kernel"),
    ("perf_event_open", "counters are side channels, and a frequent source of kernel bugs"),
    ("userfaultfd", "stalling the kernel on a page fault makes races easy to win"),
    ("keyctl add_key request_key", "keyrings are shared across namespaces"),
    ("fanotify_init fanotify_mark", "it watches the host's file activity"),
    ("vmsplice memfd_secret", "it holds memory that no ceiling counts"),
    ("modify_ldt", "segment tables have been a route to kernel exploits"),
    ("syslog", "the kernel's log tells of the host and of kernel addresses"),
    (
        "kexec_load kexec_file_load delete_module reboot swapon swapoff acct clock_settime settimeofday sethostname \
         setdomainname iopl ioperm quotactl quotactl_fd vhangup",
        "it administers the machine",
    ),
];

/// A second kind of lease, for which libc has no name.
const F_SETDELEG: u64 = 1040;

const UNUSUAL: &str = "few programs need it, so its kernel code is little tested";
const RARE: &str = "each rare family and protocol is kernel code that few have tested";

/// By number, from 3. Unix sockets and those of the loopback are no hazard.
const FAMILIES: &str = "ax25 ipx appletalk netrom bridge atmpvc x25 - rose decnet netbeui security key netlink packet ash \
    econet atmsvc rds sna irda pppox wanpipe llc ib mpls can tipc bluetooth iucv rxrpc isdn phonet ieee802154 caif alg nfc \
    vsock kcm qipcrtr smc xdp mctp";

/// Where keys and tokens live in a home.
pub const SECRETS: [&str; 14] = [
    ".ssh",
    ".aws",
    ".azure",
    ".gnupg",
    ".kube",
    ".docker",
    ".config",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".git-credentials",
    ".password-store",
    ".mozilla",
    ".vault-token",
];

#[derive(Debug)]
pub struct Hazard {
    /// That of its probe.
    pub id: String,
    pub syscall: &'static str,
    /// A call is this hazard if it meets every condition of one case.
    pub cases: Vec<Vec<Condition>>,
    /// What the call does, as in "Calls ptrace".
    pub what: String,
    pub why: &'static str,
}

impl Hazard {
    /// Whether it has a reason of its own, beyond being rare.
    pub fn is_singular(&self) -> bool {
        ![UNUSUAL, RARE].contains(&self.why)
    }
}

pub static HAZARDS: LazyLock<Vec<Hazard>> =
    LazyLock::new(|| whole_calls().chain(by_arguments()).chain(sockets()).collect());

pub fn of_call(syscall: &str, args: &[u64; 6]) -> Option<&'static Hazard> {
    let is_met = |case: &Vec<Condition>| case.iter().all(|condition| condition.holds(args));
    HAZARDS.iter().find(|hazard| hazard.syscall == syscall && hazard.cases.iter().any(is_met))
}

/// Each syscall that is not known to be ordinary, so that a new one starts as a hazard.
fn whole_calls() -> impl Iterator<Item = Hazard> {
    let is_ordinary = |name: &str| {
        UNGROUPED.split(' ').any(|known| known == name)
            || GROUPS.values().flat_map(|group| &group.rules).any(|(known, _)| *known == name)
    };
    Arch::NATIVE.syscalls().filter(move |(_, name)| !is_ordinary(name)).map(|(_, syscall)| {
        let reason = REASONS.iter().find(|(names, _)| names.split(' ').any(|name| name == syscall));
        Hazard {
            id: format!("syscall.{syscall}"),
            syscall,
            cases: vec![Vec::new()],
            what: format!("Calls {syscall}"),
            why: reason.map_or(UNUSUAL, |(_, why)| why),
        }
    })
}

fn test(index: u8, test: Test) -> Condition {
    Condition { index, width: Width::Bits32, test }
}

fn masked(index: u8, mask: u64, value: u64) -> Condition {
    test(index, Test::OneOf { mask, values: vec![value] })
}

fn equals(index: u8, value: u64) -> Condition {
    masked(index, u32::MAX.into(), value)
}

fn hazard(
    id: &str,
    syscall: &'static str,
    cases: Vec<Vec<Condition>>,
    what: &str,
    why: &'static str,
) -> Hazard {
    Hazard { id: id.to_owned(), syscall, cases, what: what.to_owned(), why }
}

fn by_arguments() -> [Hazard; 5] {
    use libc::*;
    let namespaces =
        [CLONE_NEWUSER, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWNET, CLONE_NEWIPC, CLONE_NEWUTS, CLONE_NEWCGROUP];
    let one = |index, value: u64| vec![vec![equals(index, value)]];
    [
        hazard(
            "syscall.clone_namespace",
            "clone",
            namespaces.map(|flag| vec![masked(0, flag as u64, flag as u64)]).into(),
            "Asks clone for a namespace",
            "other namespaces open kernel code that is meant for root",
        ),
        hazard(
            "terminal.inject",
            "ioctl",
            one(1, TIOCSTI),
            "Asks for TIOCSTI",
            "it types into the caller's terminal",
        ),
        hazard(
            "terminal.console",
            "ioctl",
            one(1, TIOCLINUX),
            "Asks for TIOCLINUX",
            "it pastes into a virtual console",
        ),
        hazard(
            "syscall.lease",
            "fcntl",
            [F_SETLEASE as u64, F_SETDELEG].map(|command| vec![equals(1, command)]).into(),
            "Takes a lease or a delegation on a file",
            "it stalls every other process that opens the file",
        ),
        hazard(
            "syscall.undumpable",
            "prctl",
            one(0, PR_SET_DUMPABLE as u64),
            "Makes itself undumpable",
            "it hides the process's descriptors from the supervisor",
        ),
    ]
}

fn sockets() -> impl Iterator<Item = Hazard> {
    use libc::*;
    let families =
        (3..).zip(FAMILIES.split_whitespace()).filter(|(_, name)| *name != "-").map(|(family, name)| {
            let why = match name {
                "vsock" => "it reaches the hypervisor from any network namespace",
                "packet" => "it reads and forges raw frames",
                "netlink" => "it configures the kernel's networking, a frequent source of exploits",
                _ => RARE,
            };
            let what = format!("Asks for an AF_{} socket", name.to_uppercase());
            hazard(&format!("socket.{name}"), "socket", vec![vec![equals(0, family)]], &what, why)
        });
    let raw = [("socket.raw", AF_INET), ("socket.raw6", AF_INET6)].map(|(id, family)| {
        let case = vec![equals(0, family as u64), masked(1, 0xf, SOCK_RAW as u64)];
        hazard(id, "socket", vec![case], "Asks for a raw IP socket", "it forges packets")
    });
    let list = |values: &[i32]| values.iter().map(|value| *value as u64).collect();
    let inet = || test(0, Test::OneOf { mask: u32::MAX.into(), values: list(&[AF_INET, AF_INET6]) });
    let usual = list(&[IPPROTO_IP, IPPROTO_TCP, IPPROTO_UDP]);
    let rare = vec![
        vec![inet(), test(2, Test::NoneOf { mask: u32::MAX.into(), values: usual })],
        vec![inet(), test(1, Test::OneOf { mask: 0xf, values: list(&[SOCK_SEQPACKET, SOCK_DCCP, 10]) })],
    ];
    let protocol = hazard("socket.protocol", "socket", rare, "Asks for an IP protocol such as SCTP", RARE);
    families.chain(raw).chain([protocol])
}

/// Whether this real path is somebody's home, or holds homes. `own` is the caller's.
pub fn holds_a_home(path: &Path, own: Option<&PathBuf>) -> bool {
    ["/home", "/root"].map(Path::new).contains(&path)
        || path.parent() == Some(Path::new("/home"))
        || own.is_some_and(|home| home.starts_with(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_name_is_a_syscall_and_every_reason_is_used() {
        let known = crate::tables::known_name;
        assert_eq!(UNGROUPED.split(' ').find(|name| known(name).is_none()), None);
        for name in REASONS.iter().flat_map(|(names, _)| names.split(' ')) {
            let is_hazard = HAZARDS.iter().any(|hazard| hazard.syscall == name);
            assert!(known(name).is_some() && is_hazard == Arch::NATIVE.number(name).is_some(), "{name}");
        }
    }
}
