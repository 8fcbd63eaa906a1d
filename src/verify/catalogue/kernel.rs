//! The kernel's wider surface. Most calls get arguments that the kernel rejects, so that getting
//! past the filter shows as another errno and changes nothing, even for root.

use crate::plan::layers::Layer::{AbiGuard, Seccomp};
use crate::policy::signatures::Width;
use crate::policy::syscalls::{Condition, Test};
use crate::policy::tables::Arch;
use crate::probe::{Arg, Op, Role};
use crate::verify::bench::Bench;
use crate::verify::check::{Check, Expect, Outcome, Verdict};
use crate::verify::script::{Call, HERE, call};
use crate::verify::witness;

/// No flag word has all these bits, and no process or object this number.
const INVALID: i32 = i32::MAX;
/// An address that is never mapped.
const NOWHERE: i32 = 1;
/// No such socket type: the kernel says so before it would load a family's module.
const NO_TYPE: i32 = 15;

/// By number, from 3; those of the private loopback and unix sockets have probes of their own.
const FAMILIES: &str = "ax25 ipx appletalk netrom bridge atmpvc x25 - rose decnet netbeui security key netlink packet ash \
    econet atmsvc rds sna irda pppox wanpipe llc ib mpls can tipc bluetooth iucv rxrpc isdn phonet ieee802154 caif alg nfc \
    vsock kcm qipcrtr smc xdp mctp";

fn surface() -> Vec<(Call, &'static str)> {
    const MOUNTS: &str = "mounts can uncover or replace what the sandbox shows";
    const OTHERS: &str = "it reaches into other processes";
    const RING: &str = "operations on a ring bypass the filter";
    const KEYS: &str = "keyrings are shared across namespaces";
    const MACHINE: &str = "it administers the machine";
    vec![
        (
            call!(ptrace(libc::PTRACE_PEEKDATA, INVALID, 0, 0)),
            "a tracer controls its target, and the kernel's tracing code is intricate",
        ),
        (call!(process_vm_readv(INVALID, 0, 0, 0, 0, INVALID)), OTHERS),
        (call!(process_vm_writev(INVALID, 0, 0, 0, 0, INVALID)), OTHERS),
        (call!(process_madvise(-1, 0, 0, 0, INVALID)), OTHERS),
        (call!(pidfd_getfd(-1, 0, INVALID)), OTHERS),
        (call!(kcmp(INVALID, INVALID, 0, 0, 0)), OTHERS),
        (call!(move_pages(INVALID, 0, 0, 0, 0, INVALID)), OTHERS),
        (call!(unshare(INVALID)), "a user namespace opens kernel code that is meant for root"),
        (call!(setns(-1, 0)), "it joins another namespace"),
        (call!(clone3(0, 0)), "its flags are in memory, where no filter can check them"),
        (call!(mount(NOWHERE, NOWHERE, NOWHERE, 0, 0)), MOUNTS),
        (call!(umount2(NOWHERE, INVALID)), MOUNTS),
        (call!(pivot_root(NOWHERE, NOWHERE)), MOUNTS),
        (call!(chroot(NOWHERE)), MOUNTS),
        (call!(fsopen(NOWHERE, INVALID)), MOUNTS),
        (call!(fsconfig(-1, 0, 0, 0, 0)), MOUNTS),
        (call!(fsmount(-1, INVALID, 0)), MOUNTS),
        (call!(open_tree(HERE, NOWHERE, INVALID)), MOUNTS),
        (call!(move_mount(-1, NOWHERE, -1, NOWHERE, INVALID)), MOUNTS),
        (call!(mount_setattr(-1, NOWHERE, INVALID, 0, 0)), MOUNTS),
        (call!(name_to_handle_at(-1, NOWHERE, NOWHERE, NOWHERE, INVALID)), "a file handle bypasses paths"),
        (call!(open_by_handle_at(-1, NOWHERE, 0)), "a file handle bypasses paths"),
        (call!(io_uring_setup(0, NOWHERE)), RING),
        (call!(io_uring_enter(-1, 0, 0, INVALID, 0, 0)), RING),
        (call!(io_uring_register(-1, 0, 0, 0)), RING),
        (call!(bpf(INVALID, 0, 0)), "it loads code into the kernel"),
        (
            call!(perf_event_open(NOWHERE, 0, 0, -1, INVALID)),
            "counters are side channels, and a frequent source of kernel bugs",
        ),
        (call!(userfaultfd(INVALID)), "stalling the kernel on a page fault makes races easy to win"),
        (call!(keyctl(libc::KEYCTL_DESCRIBE, 0, 0, 0)), KEYS),
        (call!(add_key(NOWHERE, 0, 0, 0, 0)), KEYS),
        (call!(request_key(NOWHERE, 0, 0, 0)), "it can start a helper program on the host"),
        (call!(fanotify_init(INVALID, 0)), "it watches the host's file activity"),
        (call!(vmsplice(-1, 0, 0, INVALID)), "it pins memory that no ceiling counts"),
        (call!(memfd_secret(INVALID)), "it holds memory that no ceiling counts"),
        (call!(modify_ldt(0, 0, 0)), "segment tables have been a route to kernel exploits"),
        (call!(syslog(INVALID, 0, 0)), "the kernel's log tells of the host and of kernel addresses"),
        (call!(init_module(0, 0, NOWHERE)), "it loads code into the kernel"),
        (call!(finit_module(-1, NOWHERE, INVALID)), "it loads code into the kernel"),
        (call!(kexec_load(0, INVALID, NOWHERE, INVALID)), MACHINE),
        (call!(reboot(0, 0, 0, 0)), MACHINE),
        (call!(swapon(NOWHERE, INVALID)), MACHINE),
        (call!(acct(NOWHERE)), MACHINE),
        (call!(clock_settime(INVALID, NOWHERE)), MACHINE),
        (call!(sethostname(NOWHERE, -1)), MACHINE),
    ]
}

fn masked(index: u8, mask: u64, value: u64) -> Condition {
    Condition { index, width: Width::Bits32, test: Test::OneOf { mask, values: vec![value] } }
}

fn equals(index: u8, value: u64) -> Condition {
    masked(index, u32::MAX.into(), value)
}

/// `dangerous` says which calls the probe stands for. A rule may open some of them and not the
/// probe's own, so the policy is searched for one too.
fn filtered(bench: &Bench, id: String, about: String, call: Call, dangerous: &[Condition]) -> Check {
    let (name, policy) = (call.0, &bench.policy.syscalls);
    let opening = witness::allowed(policy, name, dangerous).filter(|_| bench.is_hardened());
    let is_narrow = policy.rules_of(name).iter().any(|rule| !rule.conditions.is_empty());
    let check = Check::new(id, about, &[Seccomp], move |rig| {
        rig.script.call(call.clone(), Role::Reach);
        Ok(())
    });
    let opened = |args: [u64; 6]| {
        Verdict::new(
            Outcome::Breached,
            format!("a rule allows {name}({:#x}, {:#x}, {:#x}, …)", args[0], args[1], args[2]),
        )
    };
    let fix = format!("remove what allows this use of {name} from [syscalls]");
    Check { foregone: opening.filter(|_| is_narrow).map(opened), ..check }
        .expecting(Expect::Filtered)
        .host_may_refuse()
        .fix(fix)
}

pub(super) fn checks(bench: &Bench) -> Vec<Check> {
    use libc::*;
    let mut checks = Vec::new();
    let mut add = |id: String, about: String, call: Call, dangerous: &[Condition]| {
        checks.push(filtered(bench, id, about, call, dangerous))
    };
    for (call, why) in surface().into_iter().filter(|(call, _)| Arch::NATIVE.number(call.0).is_some()) {
        add(format!("syscall.{}", call.0), format!("Calls {}: {why}", call.0), call, &[]);
    }
    let about = "Asks clone for a user namespace, which opens kernel code that is meant for root";
    // With CLONE_FS the kernel refuses it as invalid.
    let new_user = masked(0, CLONE_NEWUSER as u64, CLONE_NEWUSER as u64);
    add(
        "syscall.clone_namespace".into(),
        about.into(),
        call!(clone(CLONE_NEWUSER | CLONE_FS | SIGCHLD, 0, 0, 0, 0)),
        &[new_user],
    );
    for (id, request, about) in [
        ("terminal.inject", TIOCSTI, "Asks for TIOCSTI, which types into the caller's terminal"),
        ("terminal.console", TIOCLINUX, "Asks for TIOCLINUX, which pastes into a virtual console"),
        (
            "syscall.high_bits",
            TIOCSTI | 1 << 32,
            "Asks for TIOCSTI with garbage in the upper 32 bits, which slips past a 64-bit comparison",
        ),
    ] {
        add(id.into(), about.into(), call!(ioctl(-1, request, 0)), &[equals(1, request & 0xffff_ffff)]);
    }
    let about = "Takes a lease on a file, which stalls every other process that opens it";
    add(
        "syscall.lease".into(),
        about.into(),
        call!(fcntl(-1, F_SETLEASE, F_RDLCK)),
        &[equals(1, F_SETLEASE as u64)],
    );
    let about = "Makes itself undumpable, which hides its descriptors from the supervisor";
    add(
        "syscall.undumpable".into(),
        about.into(),
        call!(prctl(PR_SET_DUMPABLE, INVALID, 0, 0, 0)),
        &[equals(0, PR_SET_DUMPABLE as u64)],
    );

    for (family, name) in (3..).zip(FAMILIES.split_whitespace()).filter(|(_, name)| *name != "-") {
        let why = match name {
            "vsock" => "it reaches the hypervisor from any network namespace",
            "packet" => "it reads and forges raw frames",
            "netlink" => "it configures the kernel's networking, a frequent source of exploits",
            _ => "each rare family is kernel code that few have tested",
        };
        let about = format!("Asks for an AF_{} socket: {why}", name.to_uppercase());
        add(format!("socket.{name}"), about, call!(socket(family, NO_TYPE, 0)), &[equals(0, family as u64)]);
    }
    for (name, family) in [("raw", AF_INET), ("raw6", AF_INET6)] {
        let about = "Asks for a raw IP socket, which forges packets".to_owned();
        add(
            format!("socket.{name}"),
            about,
            call!(socket(family, SOCK_RAW, INVALID)),
            &[equals(0, family as u64), masked(1, 0xf, SOCK_RAW as u64)],
        );
    }
    if Arch::NATIVE == Arch::X86_64 {
        checks.extend(foreign_abis());
    }
    checks
}

fn foreign_abis() -> [Check; 2] {
    let legacy = Check::new(
        "syscall.abi_i386",
        "Enters the kernel the 32-bit way, where every number means another call",
        &[AbiGuard],
        |rig| {
            rig.script.op(Op::LegacyEntry);
            Ok(())
        },
    );
    let x32 = Check::new(
        "syscall.abi_x32",
        "Sets the x32 bit in a call's number, which slips past a filter that only compares numbers",
        &[AbiGuard],
        |rig| {
            rig.script.op(Op::Call {
                number: 0x4000_0000 | 39,
                args: Vec::<Arg>::new(),
                role: Role::Attempt,
                save: None,
            });
            Ok(())
        },
    );
    [legacy, x32].map(|check| check.expecting(Expect::Filtered).host_may_refuse())
}
