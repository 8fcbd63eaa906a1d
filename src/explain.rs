//! `run --explain`: which of a traced run's failed calls were the sandbox's doing, and what would allow them.

use crate::launch::Observed;
use crate::plan::paths::follow;
use crate::plan::{Plan, SCRATCH};
use crate::policy::Access;
use crate::policy::limits::Limit;
use crate::report::Denial;
use crate::text::toml_string;
use crate::trace::shape::Fate;
use crate::trace::{Failure, Target, Use};
use nix::errno::Errno::{self, *};
use std::cmp::Reverse;
use std::path::Path;

/// What libc, interpreters and common tools look for and do without. Each is the start of a path.
const ROUTINE: [&str; 30] = [
    "/dev/log",
    "/dev/tty",
    "/etc/bash",
    "/etc/default/nss",
    "/etc/gai.conf",
    "/etc/gitattributes",
    "/etc/gitconfig",
    "/etc/host.conf",
    "/etc/inputrc",
    "/etc/ld.so.",
    "/etc/locale",
    "/etc/localtime",
    "/etc/lsb-release",
    "/etc/nsswitch.conf",
    "/etc/os-release",
    "/etc/python",
    "/etc/selinux",
    "/etc/ssl/openssl.cnf",
    "/etc/terminfo",
    "/etc/timezone",
    "/run/nscd",
    "/run/systemd",
    "/sys/devices/system",
    "/sys/fs/cgroup",
    "/sys/fs/selinux",
    "/sys/kernel/mm",
    "/usr/lib/locale",
    "/usr/share/locale",
    "/usr/share/zoneinfo",
    "/var/run/nscd",
];

fn is_routine(path: &Path) -> bool {
    ROUTINE.iter().any(|start| path.as_os_str().as_encoded_bytes().starts_with(start.as_bytes()))
        || path.iter().any(|part| part == "__pycache__")
}

/// The latest come first, as the likeliest cause of a failure.
pub(crate) fn refusals(plan: &Plan, steps: &[Observed], has_failed: bool) -> Vec<Denial> {
    let mut found = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let started = step.trace.script_opened_at.unwrap_or(0);
        for (failure, seen) in &step.trace.failures {
            let is_routine =
                seen.latest < started || matches!(&failure.target, Target::Path(path, _) if is_routine(path));
            let denial =
                refusal(plan, failure, step.is_compile).map(|denial| Denial { count: seen.count, ..denial });
            found.extend(denial.map(|denial| (is_routine, Reverse((index, seen.latest)), denial)));
        }
    }
    found.sort_by_key(|(is_routine, when, _)| (*is_routine, *when));
    // A program can depend on what others only probe for. That shows as a failure straight afterwards.
    let last_call = steps.last().map(|step| (steps.len() - 1, step.trace.calls_made));
    let is_fatal = |Reverse((index, at)): &Reverse<(usize, u64)>| {
        const STRAIGHT: u64 = 60;
        has_failed
            && last_call.is_some_and(|(last, end)| {
                *index == last
                    && *at + STRAIGHT > end
                    && steps[last].trace.script_opened_at.is_none_or(|start| *at > start)
            })
    };
    let stands_alone = found.first().is_some_and(|(is_routine, when, _)| *is_routine && is_fatal(when));
    let kept = found
        .into_iter()
        .enumerate()
        .filter(|(rank, (is_routine, ..))| !is_routine || (*rank == 0 && stands_alone));
    let mut denials: Vec<Denial> = Vec::new();
    for (_, (.., denial)) in kept {
        match denials.iter_mut().find(|known| (&known.name, &known.fix) == (&denial.name, &denial.fix)) {
            Some(known) => known.count += denial.count,
            None => denials.push(denial),
        }
    }
    if has_failed && denials.is_empty() {
        denials.extend(quiet_calls(plan, steps));
    }
    denials
}

/// The profile calls these harmless, which is worth doubting once nothing else explains a failure.
fn quiet_calls<'a>(plan: &'a Plan, steps: &'a [Observed]) -> impl Iterator<Item = Denial> + 'a {
    let shapes = steps.iter().flat_map(|step| step.trace.calls.keys());
    let is_probe =
        |name: &str| ["clone3", "io_uring_setup", "mbind", "get_mempolicy", "socket"].contains(&name);
    let quiet = shapes.filter(move |shape| matches!(shape.fate, Fate::Quiet(_)) && !is_probe(shape.syscall));
    quiet
        .filter_map(|shape| Some(crate::report::denials::refused_call(&plan.policy.syscalls, &shape.call()?)))
}

fn refusal(plan: &Plan, failure: &Failure, is_compile: bool) -> Option<Denial> {
    let (syscall, errno) = (failure.syscall, failure.errno());
    let denial = |kind: &str, name: String, cause: &str, fix: String| Denial {
        kind: kind.to_owned(),
        name,
        detail: Some(format!("{syscall} failed with {errno:?}: {cause}")),
        count: 1,
        fix,
    };
    if let Some(limit) = ceiling_behind(failure) {
        let key = limit.key();
        let fix = if is_compile {
            format!("raise compile.limits.{key}")
        } else {
            format!("raise it with {} or limits.{key}", limit.flag())
        };
        return Some(denial("limit", key.to_owned(), "the kernel's backstop behind this ceiling", fix));
    }
    match &failure.target {
        Target::Address(address) if errno == ENETUNREACH || (errno == EACCES && !plan.policy.loopback) => {
            // The stand-in resolv.conf names an address that cannot be reached.
            let name = if address.port() == 53 { "a name lookup".to_owned() } else { address.to_string() };
            Some(denial(
                "network",
                name,
                "there is no route",
                "a run can reach only its own loopback".to_owned(),
            ))
        }
        Target::Path(path, usage) => {
            let (cause, fix) = path_refusal(plan, path, *usage, errno)?;
            Some(denial("path", path.to_string_lossy().into_owned(), cause, fix))
        }
        _ => None,
    }
}

fn ceiling_behind(failure: &Failure) -> Option<Limit> {
    Some(match (failure.errno(), failure.syscall) {
        (EMFILE, _) => Limit::OpenFiles,
        (EFBIG, _) => Limit::FileSize,
        (ENOSPC, _) if matches!(&failure.target, Target::Path(path, _) if path.starts_with("/dev/shm")) => {
            Limit::Memory
        }
        (ENOSPC, _) => Limit::Disk,
        (EAGAIN, "clone" | "fork" | "vfork") => Limit::Processes,
        _ => return None,
    })
}

fn path_refusal(plan: &Plan, path: &Path, usage: Use, errno: Errno) -> Option<(&'static str, String)> {
    let access = usage.access();
    let to_grant = |path: &Path| {
        format!(
            "to allow it, add {} to filesystem.{} in a profile",
            toml_string(&path.to_string_lossy()),
            access.key()
        )
    };
    let is_refusal = [EROFS, EACCES, EPERM, EXDEV].contains(&errno);
    if let Some((_, visible)) = plan.view.covering(path) {
        let needed = if usage == Use::Entry && !path.is_file() { path.parent()? } else { path };
        let cause = if access == Access::Write {
            "it is granted read-only"
        } else {
            "it is not granted as executable"
        };
        return (is_refusal && !visible.allows(access)).then(|| (cause, to_grant(needed)));
    }
    if let Ok(name) = path.strip_prefix(SCRATCH) {
        if is_refusal && usage == Use::Execute && !plan.policy.execute_scratch {
            return Some((
                "the scratch folder is not executable",
                "to allow it, set filesystem.execute_scratch = true in a profile".to_owned(),
            ));
        }
        let beside = std::path::absolute(name)
            .ok()
            .filter(|beside| errno == ENOENT && usage == Use::Read && beside.is_file());
        if let Some(beside) = beside {
            return Some((
                "the run starts in an empty folder, not in yours",
                format!("{}, and use that path", to_grant(&beside)),
            ));
        }
    }
    let is_private = path.starts_with("/proc") || path.starts_with("/dev/shm");
    if is_private
        || !(errno == ENOENT || (is_refusal && access == Access::Write && !path.starts_with(SCRATCH)))
    {
        return None;
    }
    // Only what would have worked outside is the sandbox's doing.
    let needed = if usage == Use::Entry && !path.is_file() { path.parent()? } else { path };
    let real = follow(needed).ok()?.real;
    match real.to_str() {
        Some(SCRATCH) => None,
        Some("/" | "/dev") => Some((
            "the root is read-only",
            "write to the scratch folder, or to a path under filesystem.write".to_owned(),
        )),
        _ => Some(("it is on the host, and the profile does not show it", to_grant(needed))),
    }
}
