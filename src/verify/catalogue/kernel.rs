//! The kernel's wider surface. Most calls get arguments that the kernel rejects, so that getting
//! past the filter shows as another errno and changes nothing, even for root.

use crate::verify::check::{Check, Expect, Outcome, Verdict};
use crate::verify::harness::Harness;
use crate::verify::script::{Call, HERE, call};
use qharden_core::probe::{Arg, Op, Role};
use qharden_policy::plan::layers::Layer::{AbiGuard, Seccomp};
use qharden_policy::profile::surfaces::{self, SURFACES, Surface};
use qharden_policy::semantics::calls::{Answer, Rules, witness};
use qharden_policy::semantics::sets::Sets;
use qharden_policy::signatures::Width;
use qharden_policy::syscalls::{Condition, Test};
use qharden_policy::tables::Arch;

/// No flag word has all these bits, and no process or object this number.
const INVALID: i32 = i32::MAX;
/// An address that is never mapped.
const NOWHERE: i32 = 1;
/// No such socket type: the kernel says so before it would load a family's module.
const NO_TYPE: i32 = 15;

/// A harmless way to make each of the best-known dangerous calls.
fn whole_calls() -> Vec<Call> {
    vec![
        call!(ptrace(libc::PTRACE_PEEKDATA, INVALID, 0, 0)),
        call!(process_vm_readv(INVALID, 0, 0, 0, 0, INVALID)),
        call!(process_vm_writev(INVALID, 0, 0, 0, 0, INVALID)),
        call!(process_madvise(-1, 0, 0, 0, INVALID)),
        call!(pidfd_getfd(-1, 0, INVALID)),
        call!(kcmp(INVALID, INVALID, 0, 0, 0)),
        call!(move_pages(INVALID, 0, 0, 0, 0, INVALID)),
        call!(unshare(INVALID)),
        call!(setns(-1, 0)),
        call!(clone3(0, 0)),
        call!(mount(NOWHERE, NOWHERE, NOWHERE, 0, 0)),
        call!(umount2(NOWHERE, INVALID)),
        call!(pivot_root(NOWHERE, NOWHERE)),
        call!(chroot(NOWHERE)),
        call!(fsopen(NOWHERE, INVALID)),
        call!(fsconfig(-1, 0, 0, 0, 0)),
        call!(fsmount(-1, INVALID, 0)),
        call!(open_tree(HERE, NOWHERE, INVALID)),
        call!(move_mount(-1, NOWHERE, -1, NOWHERE, INVALID)),
        call!(mount_setattr(-1, NOWHERE, INVALID, 0, 0)),
        call!(name_to_handle_at(-1, NOWHERE, NOWHERE, NOWHERE, INVALID)),
        call!(open_by_handle_at(-1, NOWHERE, 0)),
        call!(io_uring_setup(0, NOWHERE)),
        call!(io_uring_enter(-1, 0, 0, INVALID, 0, 0)),
        call!(io_uring_register(-1, 0, 0, 0)),
        call!(bpf(INVALID, 0, 0)),
        call!(perf_event_open(NOWHERE, 0, 0, -1, INVALID)),
        call!(userfaultfd(INVALID)),
        call!(keyctl(libc::KEYCTL_DESCRIBE, 0, 0, 0)),
        call!(add_key(NOWHERE, 0, 0, 0, 0)),
        call!(request_key(NOWHERE, 0, 0, 0)),
        call!(fanotify_init(INVALID, 0)),
        call!(vmsplice(-1, 0, 0, INVALID)),
        call!(memfd_secret(INVALID)),
        call!(modify_ldt(0, 0, 0)),
        call!(syslog(INVALID, 0, 0)),
        call!(init_module(0, 0, NOWHERE)),
        call!(finit_module(-1, NOWHERE, INVALID)),
        call!(kexec_load(0, INVALID, NOWHERE, INVALID)),
        call!(reboot(0, 0, 0, 0)),
        call!(swapon(NOWHERE, INVALID)),
        call!(acct(NOWHERE)),
        call!(clock_settime(INVALID, NOWHERE)),
        call!(sethostname(NOWHERE, -1)),
        // This value only asks.
        call!(personality(u32::MAX)),
    ]
}

/// By number, from 3. A dash stands for one that is ordinary, or a surface of its own.
const FAMILIES: &str = "ax25 ipx appletalk netrom bridge atmpvc x25 - rose decnet netbeui security key - - ash econet \
    atmsvc rds sna irda pppox wanpipe llc ib mpls can tipc bluetooth iucv rxrpc isdn phonet ieee802154 caif alg nfc - kcm \
    qipcrtr smc xdp mctp";

/// What it does, and the call.
fn harmless_call(id: &str, name: &str) -> (String, Option<Call>) {
    use libc::*;
    let (what, call) = match id {
        // With CLONE_FS the kernel refuses it as invalid.
        "syscall.clone_namespace" => {
            ("Asks clone for a namespace", call!(clone(CLONE_NEWUSER | CLONE_FS | SIGCHLD, 0, 0, 0, 0)))
        }
        "terminal.inject" => ("Asks for TIOCSTI", call!(ioctl(-1, TIOCSTI, 0))),
        "terminal.console" => ("Asks for TIOCLINUX", call!(ioctl(-1, TIOCLINUX, 0))),
        "syscall.lease" => ("Takes a lease or a delegation on a file", call!(fcntl(-1, F_SETLEASE, F_RDLCK))),
        "syscall.undumpable" => ("Makes itself undumpable", call!(prctl(PR_SET_DUMPABLE, INVALID, 0, 0, 0))),
        "socket.raw" => ("Asks for a raw IP socket", call!(socket(AF_INET, SOCK_RAW, INVALID))),
        "socket.raw6" => ("Asks for a raw IP socket", call!(socket(AF_INET6, SOCK_RAW, INVALID))),
        "socket.protocol" => {
            ("Asks for an IP protocol such as SCTP", call!(socket(AF_INET, NO_TYPE, IPPROTO_SCTP)))
        }
        "socket.netlink" => ("Asks for an AF_NETLINK socket", call!(socket(AF_NETLINK, NO_TYPE, 0))),
        "socket.packet" => ("Asks for an AF_PACKET socket", call!(socket(AF_PACKET, NO_TYPE, 0))),
        "socket.vsock" => ("Asks for an AF_VSOCK socket", call!(socket(AF_VSOCK, NO_TYPE, 0))),
        _ => return (format!("Calls {name}"), whole_calls().into_iter().find(|call| call.0 == name)),
    };
    (what.to_owned(), Some(call))
}

fn filtered(id: &str, about: String, call: Call) -> Check {
    let fix = format!("remove what allows this use of {} from [syscalls]", call.0);
    let check = Check::new(id, about, &[Seccomp], move |fixture| {
        fixture.script.call(call.clone(), Role::Reach);
        Ok(())
    });
    check.expecting(Expect::Filtered).host_may_refuse().fix(fix)
}

/// A rule may open part of a surface and not the probe's own call, so the policy is searched too. What has no
/// harmless call appears only where the policy opens it.
fn of_calls(
    harness: &Harness,
    surface: &'static Surface,
    id: &str,
    (what, call): (String, Option<Call>),
    (syscall, cases): (&'static str, &[&[Condition]]),
) -> Option<Check> {
    let policy = &harness.policy.syscalls;
    let opened = Sets::with(|sets| {
        let calls = cases.iter().fold(sets.none(), |all, case| all | sets.all_of(case));
        let call = witness(sets, syscall, calls & policy.answers(sets, syscall).with(Answer::Allow))?;
        Some(Verdict::new(Outcome::Breached, format!("the profile allows {}", call.text)))
    });
    let opened = opened.unwrap_or_else(|error| Some(Verdict::new(Outcome::CouldNotCheck, error.to_string())));
    let opened = opened.filter(|_| harness.has_layers());
    let is_narrow = policy.rules_of(syscall).iter().any(|rule| !rule.conditions.is_empty());
    let (call, foregone) = match call {
        Some(call) => (call, opened.filter(|_| is_narrow || qharden_core::sys::identity::is_filtered())),
        None => ((syscall, Vec::new()), Some(opened?)),
    };
    let check = filtered(id, format!("{what} (the kernel surface {}): {}", surface.name, surface.why), call);
    let fix = super::surfaces::unnaming(harness, surface).or(check.fix.clone());
    Some(Check { foregone, fix, surface: Some(surface), ..check })
}

fn families(harness: &Harness) -> Vec<Check> {
    let of_family = |(family, name): (u64, &str)| {
        let surface = surfaces::of_call("socket", &[family, 0, 0, 0, 0, 0]).filter(|_| name != "-")?;
        let attempt = (
            format!("Asks for an AF_{} socket", name.to_uppercase()),
            Some(call!(socket(family, NO_TYPE, 0))),
        );
        let test = Test::OneOf { mask: u32::MAX.into(), values: vec![family] };
        let case = [Condition { index: 0, width: Width::Bits32, test }];
        of_calls(harness, surface, &format!("socket.{name}"), attempt, ("socket", &[&case]))
    };
    (3..).zip(FAMILIES.split_whitespace()).filter_map(of_family).collect()
}

pub(super) fn checks(harness: &Harness) -> Vec<Check> {
    let mut checks = Vec::new();
    for surface in SURFACES.iter() {
        for parts in surface.parts.chunk_by(|a, b| a.probe == b.probe) {
            let (syscall, cases) =
                (parts[0].syscall, Vec::from_iter(parts.iter().map(|part| &part.conditions[..])));
            let id = parts[0].probe.as_ref().filter(|_| Arch::NATIVE.number(syscall).is_some());
            checks.extend(id.and_then(|id| {
                of_calls(harness, surface, id, harmless_call(id, syscall), (syscall, &cases))
            }));
        }
    }
    checks.extend(families(harness));
    let about = "Asks for TIOCSTI with garbage in the upper 32 bits, which slips past a 64-bit comparison";
    checks.push(filtered(
        "syscall.high_bits",
        about.to_owned(),
        call!(ioctl(-1, libc::TIOCSTI | 1 << 32, 0)),
    ));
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
        |fixture| {
            fixture.script.op(Op::LegacyEntry);
            Ok(())
        },
    );
    let x32 = Check::new(
        "syscall.abi_x32",
        "Sets the x32 bit in a call's number, which slips past a filter that only compares numbers",
        &[AbiGuard],
        |fixture| {
            fixture.script.op(Op::Call {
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
