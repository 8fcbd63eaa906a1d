//! The kernel's wider surface. Most calls get arguments that the kernel rejects, so that getting
//! past the filter shows as another errno and changes nothing, even for root.

use crate::verify::boundaries;
use crate::verify::check::{Check, Expect, Outcome, Verdict};
use crate::verify::harness::Harness;
use crate::verify::script::{Call, HERE, call};
use qharden_core::probe::{Arg, Op, Role};
use qharden_policy::plan::layers::Layer::{AbiGuard, Seccomp};
use qharden_policy::profile::hazards::{HAZARDS, Hazard};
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
    ]
}

fn harmless_call(hazard: &Hazard) -> Option<Call> {
    use libc::*;
    let family = || match &hazard.cases[0][0].test {
        qharden_policy::syscalls::Test::OneOf { values, .. } => values.first().copied(),
        _ => None,
    };
    Some(match hazard.id.as_str() {
        // With CLONE_FS the kernel refuses it as invalid.
        "syscall.clone_namespace" => call!(clone(CLONE_NEWUSER | CLONE_FS | SIGCHLD, 0, 0, 0, 0)),
        "terminal.inject" => call!(ioctl(-1, TIOCSTI, 0)),
        "terminal.console" => call!(ioctl(-1, TIOCLINUX, 0)),
        "syscall.lease" => call!(fcntl(-1, F_SETLEASE, F_RDLCK)),
        "syscall.undumpable" => call!(prctl(PR_SET_DUMPABLE, INVALID, 0, 0, 0)),
        "socket.raw" | "socket.raw6" => call!(socket(family()?, SOCK_RAW, INVALID)),
        "socket.protocol" => call!(socket(AF_INET, NO_TYPE, IPPROTO_SCTP)),
        _ if hazard.syscall == "socket" => call!(socket(family()?, NO_TYPE, 0)),
        _ => whole_calls().into_iter().find(|call| call.0 == hazard.syscall)?,
    })
}

fn filtered(id: &str, about: String, call: Call) -> Check {
    let fix = format!("remove what allows this use of {} from [syscalls]", call.0);
    let check = Check::new(id, about, &[Seccomp], move |fixture| {
        fixture.script.call(call.clone(), Role::Reach);
        Ok(())
    });
    check.expecting(Expect::Filtered).host_may_refuse().fix(fix)
}

/// A rule may open part of a hazard and not the probe's own call, so the policy is searched too. A
/// hazard that has no harmless call appears only where the policy opens it.
fn of_hazard(harness: &Harness, hazard: &Hazard) -> Option<Check> {
    let (name, policy) = (hazard.syscall, &harness.policy.syscalls);
    let opening = hazard.cases.iter().find_map(|case| boundaries::allowed(policy, name, case));
    let opened = opening.filter(|_| harness.has_layers()).map(|[a, b, c, ..]| {
        Verdict::new(Outcome::Breached, format!("the profile allows {name}({a:#x}, {b:#x}, {c:#x}, …)"))
    });
    let is_narrow = policy.rules_of(name).iter().any(|rule| !rule.conditions.is_empty());
    let (call, foregone) = match harmless_call(hazard) {
        Some(call) => (call, opened.filter(|_| is_narrow || qharden_core::sys::identity::is_filtered())),
        None => ((name, Vec::new()), Some(opened?)),
    };
    Some(Check { foregone, ..filtered(&hazard.id, format!("{}: {}", hazard.what, hazard.why), call) })
}

pub(super) fn checks(harness: &Harness) -> Vec<Check> {
    let mut checks: Vec<Check> = HAZARDS.iter().filter_map(|hazard| of_hazard(harness, hazard)).collect();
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
