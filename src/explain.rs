//! `run --explain`: which of a traced run's failed calls were the sandbox's doing, and what would allow them.

use crate::host::is_system;
use crate::launch::Observed;
use crate::plan::paths::follow;
use crate::plan::{Plan, SCRATCH};
use crate::policy::Access;
use crate::policy::limits::Limit;
use crate::report::Denial;
use crate::text::toml_string;
use crate::trace::shape::Fate;
use crate::trace::{Failure, Target, Use, routine};
use nix::errno::Errno::{self, *};
use std::cmp::Reverse;
use std::path::Path;

const TO_SCRATCH: &str = "write to the scratch folder, or to a path under filesystem.write";

/// The paths that were hidden and left out of [`refusals`] as routine, after the script had started.
pub(crate) fn routine_paths(plan: &Plan, steps: &[Observed]) -> Vec<String> {
    let of_step = |step: &Observed| -> Vec<String> {
        let late = step
            .trace
            .failures
            .iter()
            .filter(|(_, seen)| seen.latest >= step.trace.script_opened_at.unwrap_or(0));
        late.filter_map(|(failure, _)| refusal(plan, failure, step)).map(|denial| denial.name).collect()
    };
    let mut names: Vec<String> = steps.iter().flat_map(of_step).collect();
    names.sort();
    names.dedup();
    names
}

/// The latest come first, as the likeliest cause of a failure.
pub(crate) fn refusals(plan: &Plan, steps: &[Observed], has_failed: bool) -> Vec<Denial> {
    let (mut telling, mut doubtful) = (Vec::new(), Vec::new());
    for (index, step) in steps.iter().enumerate() {
        let started = step.trace.script_opened_at.unwrap_or(0);
        for (failure, seen) in step.trace.failures.iter().filter(|(_, seen)| seen.latest >= started) {
            let is = |kind: fn(&Path) -> bool| matches!(&failure.target, Target::Path(path, _) if kind(path));
            let denial = refusal(plan, failure, step).map(|denial| Denial { count: seen.count, ..denial });
            let list = match () {
                () if is(routine::is_optional) => continue,
                () if !is(routine::is_usual) => &mut telling,
                () if has_failed && !is(|path| path.starts_with("/dev")) => &mut doubtful,
                () => continue,
            };
            list.extend(denial.map(|denial| (Reverse((index, seen.latest)), denial)));
        }
    }
    let mut found = if telling.is_empty() { doubtful } else { telling };
    found.sort_by_key(|(when, _)| *when);
    let mut denials: Vec<Denial> = Vec::new();
    for (_, denial) in found {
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

fn refusal(plan: &Plan, failure: &Failure, step: &Observed) -> Option<Denial> {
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
        let fix = if step.is_compile {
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
            Some(denial("network", name, "there is no route", crate::report::denials::NO_ROUTE.to_owned()))
        }
        Target::Path(path, usage) => {
            let (cause, fix) = path_refusal(plan, &step.scratch, path, *usage, errno)?;
            Some(denial("path", path.to_string_lossy().into_owned(), cause, fix))
        }
        Target::Nothing if errno == EPERM && syscall.contains("kill") => Some(denial(
            "process",
            syscall.to_owned(),
            "the target is not the run's",
            "a run can signal only its own processes".to_owned(),
        )),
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

fn path_refusal(
    plan: &Plan,
    scratch: &Path,
    path: &Path,
    usage: Use,
    errno: Errno,
) -> Option<(&'static str, String)> {
    let usage = match usage {
        Use::Ask(Access::Execute) if errno == EACCES => Use::Execute,
        Use::Ask(Access::Write) if errno == EROFS => Use::Write,
        usage => usage,
    };
    let access = usage.access();
    let to_grant = |path: &Path| {
        format!(
            "to allow it, add {} to filesystem.{} in a profile",
            toml_string(&path.to_string_lossy()),
            access.key()
        )
    };
    if access == Access::Write
        && is_system(path)
        && !path.starts_with("/dev")
        && [EROFS, EACCES].contains(&errno)
    {
        return Some(("the system's folders are read-only", TO_SCRATCH.to_owned()));
    }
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
    if let Ok(name) = path.strip_prefix(scratch) {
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
    // Without a private root, what is not granted is there, and refused.
    let is_hidden = match plan.root {
        Some(_) => errno == ENOENT || (is_refusal && access == Access::Write && !path.starts_with(scratch)),
        None => is_refusal && !path.starts_with(scratch),
    };
    if is_private || !is_hidden {
        return None;
    }
    // Only what would have worked outside is the sandbox's doing.
    let needed = if usage == Use::Entry && !path.is_file() { path.parent()? } else { path };
    let real = follow(needed).ok()?.real;
    match real.to_str() {
        Some(SCRATCH) => plan
            .root
            .is_none()
            .then(|| ("a confined run has no /tmp", "write to $TMPDIR, the scratch folder".to_owned())),
        _ if access == Access::Write
            && real.is_dir()
            && (real.components().count() <= 2 || is_system(&real)) =>
        {
            Some(("the root is read-only", TO_SCRATCH.to_owned()))
        }
        _ => Some(("it is on the host, and the profile does not show it", to_grant(needed))),
    }
}
