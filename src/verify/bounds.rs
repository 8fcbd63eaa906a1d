//! How large a ceiling may be for a probe to go over it without harm to this host.

use super::accepting;
use procfs::Current;
use qharden_policy::Policy;
use qharden_policy::host::Host;
use qharden_policy::limits::Limit::{self, *};
use qharden_policy::limits::Limits;
use qharden_policy::plan::backstops;

pub(super) const TOO_LARGE: &str = "is too large to exercise safely on this host";

/// The most that a probe may take on this host.
pub(super) fn safe_maximum(limit: Limit) -> u64 {
    let available = procfs::Meminfo::current().ok().and_then(|memory| memory.mem_available).unwrap_or(0);
    match limit {
        WallTime | CpuTime => 60_000,
        Memory | FileSize | Disk => (available / 6).min(4 << 30),
        Processes => 512,
        OpenFiles => 16_384,
        Output => 64 << 20,
        Connections => 4096,
        Traffic => 4 << 30,
        _ => unreachable!("{limit:?} has no probe"),
    }
}

/// The program's ceilings, as its probes try them.
pub(super) fn of_program(policy: &Policy, host: &Host) -> Limits {
    backstops::within_hard_limits(policy.limits, host, &mut Vec::new())
}

/// The compiler's, with its times cut short.
pub(super) fn of_compiler(policy: &Policy) -> impl Iterator<Item = (Limit, u64)> {
    let most = |limit| if matches!(limit, WallTime | CpuTime) { 1000 } else { u64::MAX };
    let tried = move |limits: Limits| Limit::ALL.map(|limit| (limit, limits[limit].min(most(limit))));
    policy.compile.iter().flat_map(move |compile| tried(compile.limits))
}

/// A sentence for each ceiling that would make `verify` fail on this host by its size alone.
pub(crate) fn ceilings_too_large(policy: &Policy, host: &Host) -> Vec<String> {
    let limits = of_program(policy, host);
    let program = policy.ceilings().map(|limit| ("limits", "limit", (limit, limits[limit])));
    let compiler = of_compiler(policy).map(|ceiling| ("compile.limits", "compile", ceiling));
    let describe = |(table, group, (limit, ceiling)): (&str, &str, (Limit, u64))| {
        let (key, most) = (limit.key(), safe_maximum(limit));
        let (probe, [shown, most_shown]) =
            (format!("{group}.{key}.over"), [ceiling, most].map(|value| limit.unit().rounded(value)));
        (ceiling > most && !policy.accepted_probes.contains_key(&probe)).then(|| {
            format!(
                "{table}.{key} = {shown} is more than the {most_shown} that `verify` exercises on this host, so it \
                 will exit with 3; lower it, or {}",
                accepting(&probe)
            )
        })
    };
    program.chain(compiler).filter_map(describe).collect()
}
