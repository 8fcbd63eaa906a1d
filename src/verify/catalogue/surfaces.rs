//! The kernel surfaces that lie behind ordinary calls. Each is tried with one harmless call on the probe's own objects.

use crate::verify::check::{Check, Expect, Outcome, Verdict};
use crate::verify::harness::Harness;
use crate::verify::script::{KEPT, Script, call};
use libc::*;
use qharden_core::probe::{Arg::Buffer, Op, Role};
use qharden_policy::plan::layers::Layer::Seccomp;
use qharden_policy::profile::surfaces::{SURFACES, Surface};
use qharden_policy::semantics::calls::{reaching, witness};
use qharden_policy::semantics::sets::Sets;

const FIGETBSZ: i32 = 2;
const SO_LOCK_FILTER: i32 = 44;
const MSG_ZEROCOPY: i32 = 0x400_0000;
const NO_SOCKET_TYPE: i32 = 15;

fn socket(script: &mut Script, family: i32, kind: i32) -> &mut Script {
    script.setup(call!(socket(family, kind, 0))).keep()
}

fn set_to_zero(script: &mut Script, [family, kind]: [i32; 2], [level, option]: [i32; 2]) -> &mut Script {
    socket(script, family, kind).attempt(call!(setsockopt(KEPT, level, option, Buffer, 4)))
}

fn send(script: &mut Script, flags: i32) -> &mut Script {
    script.setup(call!(socketpair(AF_UNIX, SOCK_STREAM, 0, Buffer))).op(Op::Load { slot: 0, offset: 0 });
    script.attempt(call!(sendto(KEPT, Buffer, 1, flags, 0, 0)))
}

fn pipe(script: &mut Script) -> &mut Script {
    script.setup(call!(pipe2(Buffer, 0))).op(Op::Load { slot: 0, offset: 0 })
}

/// None of these loads a module.
fn attempt(name: &str, script: &mut Script) -> Option<&'static str> {
    const UNIX: [i32; 2] = [AF_UNIX, SOCK_STREAM];
    const UDP: [i32; 2] = [AF_INET, SOCK_DGRAM];
    let timer = |clock: clockid_t| call!(timer_create(clock, 0, Buffer));
    let (what, _): (_, &mut Script) = match name {
        "ioctl-requests" => ("Asks for FIGETBSZ", pipe(script).attempt(call!(ioctl(KEPT, FIGETBSZ, Buffer)))),
        "fcntl-commands" => ("Asks for F_NOTIFY", pipe(script).attempt(call!(fcntl(KEPT, F_NOTIFY, 0)))),
        "prctl-options" => {
            ("Asks for PR_MCE_KILL_GET", script.attempt(call!(prctl(PR_MCE_KILL_GET, 0, 0, 0, 0))))
        }
        "socket-families" => (
            "Asks for a pair of AF_TIPC sockets",
            script.call(call!(socketpair(AF_TIPC, NO_SOCKET_TYPE, 0, Buffer)), Role::Reach),
        ),
        "socket-filters" => ("Sets SO_LOCK_FILTER", set_to_zero(script, UNIX, [SOL_SOCKET, SO_LOCK_FILTER])),
        "tcp-ulp" => (
            "Asks for TCP_ULP",
            socket(script, AF_INET, SOCK_STREAM)
                .attempt(call!(getsockopt(KEPT, SOL_TCP, TCP_ULP, Buffer, Buffer))),
        ),
        "udp-encapsulation" => ("Sets UDP_ENCAP", set_to_zero(script, UDP, [SOL_UDP, UDP_ENCAP])),
        "ip-options" => ("Sets IP_OPTIONS", set_to_zero(script, UDP, [SOL_IP, IP_OPTIONS])),
        "multicast" => ("Sets IP_MULTICAST_IF", set_to_zero(script, UDP, [SOL_IP, IP_MULTICAST_IF])),
        "socket-options" => ("Sets SO_PRIORITY", set_to_zero(script, UNIX, [SOL_SOCKET, SO_PRIORITY])),
        "out-of-band" => ("Sends with MSG_OOB", send(script, MSG_OOB)),
        "message-flags" => ("Sends with MSG_ZEROCOPY", send(script, MSG_ZEROCOPY)),
        "futex-pi" => (
            "Takes a free lock with FUTEX_TRYLOCK_PI",
            script.attempt(call!(futex(Buffer, FUTEX_TRYLOCK_PI | FUTEX_PRIVATE_FLAG, 0, 0, 0, 0))),
        ),
        "futex-operations" => {
            ("Asks for FUTEX_FD", script.attempt(call!(futex(Buffer, FUTEX_FD, 0, 0, 0, 0))))
        }
        "cpu-timers" => ("Creates a timer on its CPU time", script.attempt(timer(CLOCK_PROCESS_CPUTIME_ID))),
        "rare-clocks" => ("Creates a timer on CLOCK_TAI", script.attempt(timer(CLOCK_TAI))),
        "mapping-modes" => (
            "Maps a page with MAP_GROWSDOWN",
            script.attempt(call!(mmap(
                0,
                4096,
                PROT_READ,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_GROWSDOWN,
                -1,
                0
            ))),
        ),
        "memory-advice" => ("Gives MADV_COLD for no pages", script.attempt(call!(madvise(0, 0, MADV_COLD)))),
        "protection-keys" => {
            ("Calls pkey_mprotect for no pages", script.attempt(call!(pkey_mprotect(0, 0, PROT_READ, -1))))
        }
        "fallocate-modes" => (
            "Asks for FALLOC_FL_COLLAPSE_RANGE",
            script.call(call!(fallocate(-1, FALLOC_FL_COLLAPSE_RANGE, 0, 4096)), Role::Reach),
        ),
        "watch-queues" => ("Asks for O_NOTIFICATION_PIPE", script.attempt(call!(pipe2(Buffer, O_EXCL)))),
        "device-nodes" => {
            ("Asks for a device's node", script.call(call!(mknodat(-1, "", S_IFCHR, 0)), Role::Reach))
        }
        _ => return None,
    };
    Some(what)
}

pub(super) fn unnaming(harness: &Harness, surface: &Surface) -> Option<String> {
    surface
        .is_named_by(&harness.policy.syscalls)
        .then(|| format!("remove \"{}\" from kernel.allow", surface.name))
}

fn of_surface(harness: &Harness, surface: &'static Surface) -> Option<Check> {
    let about = format!("{}: {}", attempt(surface.name, &mut Script::default())?, surface.why);
    let check = Check::new(surface.id(), about, &[Seccomp], |fixture| {
        attempt(surface.name, &mut fixture.script);
        Ok(())
    });
    let opening = Sets::with(|sets| {
        let (syscall, calls) = *reaching(sets, &*harness.policy.syscalls, surface).first()?;
        Some(format!("the profile allows {}", witness(sets, syscall, calls)?.text))
            .filter(|_| harness.has_layers())
    });
    let fix =
        unnaming(harness, surface).unwrap_or("move to version 2 with `qharden profile upgrade`".to_owned());
    Some(Check {
        surface: Some(surface),
        foregone: opening.as_ref().err().map(|error| Verdict::new(Outcome::CouldNotCheck, error.to_string())),
        opening: opening.unwrap_or_default(),
        is_of_version_2: true,
        ..check.expecting(Expect::Filtered).host_may_refuse().fix(fix)
    })
}

pub(super) fn checks(harness: &Harness) -> Vec<Check> {
    SURFACES.iter().filter_map(|surface| of_surface(harness, surface)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use qharden_core::probe::Arg;
    use qharden_policy::profile::surfaces::of_call;
    use qharden_policy::tables::Arch;

    #[test]
    fn each_surface_that_has_no_other_probe_is_tried_by_a_call_of_its_own() {
        for surface in SURFACES.iter().filter(|surface| surface.parts.iter().any(|part| part.probe.is_none()))
        {
            let mut script = Script::default();
            attempt(surface.name, &mut script);
            let Some(Op::Call { number, args, .. }) = script.0.last() else { panic!("{}", surface.name) };
            let value =
                |at: usize| if let Some(Arg::Number(value)) = args.get(at) { *value as u64 } else { 0 };
            let reached = of_call(Arch::NATIVE.name(*number).unwrap(), &std::array::from_fn(value));
            assert_eq!(reached.map(|found| found.name), Some(surface.name));
        }
    }
}
