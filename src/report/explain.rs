//! The one line that says why a run ended.

use super::{Breach, Denial, Evidence, Stop, signal_name};
use crate::policy::limits::Limit;
use crate::sys::process::Ending;

const MOST_NAMED: usize = 4;

pub(super) fn why(step: &Evidence) -> Option<String> {
    let who = if step.is_compile { "the compiler" } else { "the program" };
    let ending = match step.ending {
        Ending::Exited(code) => format!("{who} exited with {code}"),
        Ending::Signalled(signal) => format!("{who} died of {}", signal_name(signal)),
    };
    Some(match (&step.stop, step.denials.as_slice()) {
        (Some(Stop::Breach(breach)), _) => over_limit(breach, step.is_compile),
        (Some(Stop::Forbidden(denial)), _) => {
            format!("{who} was killed for calling {}; {}", call(denial), denial.fix)
        }
        (Some(Stop::Interrupted), _) => format!("interrupted; {who} was stopped"),
        (None, _) if step.succeeded() => return None,
        (None, denials @ [.., latest]) => {
            format!("{ending} after it was refused {}; {}", list(denials), latest.fix)
        }
        (None, []) if step.is_compile => format!("{ending}, so nothing was run"),
        (None, []) if matches!(step.ending, Ending::Signalled(_)) => format!("{ending}; no limit fired"),
        (None, []) => return None,
    })
}

fn over_limit(breach: &Breach, is_compile: bool) -> String {
    let (limit, key) = (breach.name, breach.name.key());
    let [mut observed, ceiling] = [breach.observed, breach.ceiling].map(|value| limit.unit().rounded(value));
    if observed == ceiling {
        observed = limit.unit().exact(breach.observed);
    }
    let observed = if breach.certain { observed } else { format!("an estimated {observed}") };
    let measured = match limit {
        Limit::WallTime => format!("ran for {observed}"),
        Limit::CpuTime | Limit::Memory | Limit::Disk => format!("used {observed}"),
        Limit::Processes => format!("had {observed} processes and threads"),
        Limit::OpenFiles => format!("had {observed} open in one process"),
        Limit::FileSize => format!("made a file of {observed}"),
        Limit::Output => format!("wrote {observed}"),
        Limit::Connections => format!("had {observed} open to the proxy"),
        Limit::Traffic => format!("came to send and receive {observed}"),
    };
    let (who, fix) = match is_compile && !Limit::OF_PROXY.contains(&limit) {
        true => ("the compiler", format!("compile.limits.{key} in a profile")),
        false => ("the program", format!("{} or limits.{key}", limit.flag())),
    };
    format!("stopped by the {key} limit of {ceiling}: {who} {measured}; raise it with {fix}")
}

fn call(denial: &Denial) -> String {
    match (denial.kind.as_str(), &denial.detail) {
        ("network" | "credential", Some(cause)) => format!("{} ({cause})", crate::text::quoted(&denial.name)),
        ("network", None) => "the network".to_owned(),
        ("path", Some(call)) => format!("{call} on {}", crate::text::quoted(&denial.name)),
        (_, Some(detail)) => format!("{}({detail})", denial.name),
        (_, None) => denial.name.clone(),
    }
}

/// The latest come last, as the likeliest cause.
fn list(denials: &[Denial]) -> String {
    let (unnamed, named) = denials.split_at(denials.len().saturating_sub(MOST_NAMED));
    let counted = |denial: &Denial| match denial.count {
        count @ 2.. if denial.kind == "syscall" => format!("{} {count} times", call(denial)),
        _ => call(denial),
    };
    let others = (!unnamed.is_empty()).then(|| format!("{} other calls", unnamed.len()));
    others.into_iter().chain(named.iter().map(counted)).collect::<Vec<_>>().join(", ")
}
