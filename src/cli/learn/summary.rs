//! What `learn` tells a person.

use super::Args;
use crate::learn::{Learned, coverage};
use qharden_policy::text::quoted;

const MOST_NAMED: usize = 12;

pub(super) fn lines(learned: &Learned, args: &Args) -> Vec<String> {
    let verb = if args.keep_failed { "failed, and is learned from as asked" } else { "is not learned from" };
    let mut lines: Vec<String> = learned
        .failed
        .iter()
        .map(|problem| format!("{} {verb}: {}", quoted(&problem.id), problem.cause))
        .collect();
    let unlisted = learned.failed_count - learned.failed.len();
    lines.extend((unlisted > 0).then(|| format!("and {unlisted} more runs failed")));
    lines.extend(learned.notes.iter().cloned());
    for problem in &learned.replay_failures {
        lines.push(format!(
            "{} does not pass under the learned profile: {}",
            quoted(&problem.id),
            problem.cause
        ));
    }
    if learned.text.is_none() {
        lines.push(match learned.learned_from {
            0 => "nothing was written, since no run passed; give the workload its files with --ro and --rw, or learn from it anyway with --keep-failed",
            _ => "nothing was written, since the replay failed; --no-replay writes the profile all the same",
        }.to_owned());
        return lines;
    }
    for key in args.overrides.passed_variables() {
        lines.push(format!(
            "your value of {} is not in the profile; pass it to each run with --env",
            quoted(key)
        ));
    }
    if !learned.dropped.is_empty() {
        lines.push(format!(
            "the workload does without: {}",
            Vec::from_iter(learned.dropped.iter().copied()).join(" ")
        ));
    }
    if let unused @ [_, ..] = learned.unused_in_base.as_slice() {
        let more = if unused.len() > MOST_NAMED {
            format!(" and {} more, listed in the file", unused.len() - MOST_NAMED)
        } else {
            String::new()
        };
        lines.push(format!(
            "the base allows, and nothing used: {}{more}",
            unused[..unused.len().min(MOST_NAMED)].join(" ")
        ));
    }
    let Learned { syscalls_allowed, paths_granted, learned_from, runs, .. } = learned;
    let replay = &learned.replay_claim;
    lines.push(format!("wrote {}: {syscalls_allowed} syscalls and {paths_granted} paths, from {learned_from} of {runs} runs, {replay}", quoted(&args.out)));
    lines.push(coverage::describe(*learned_from, learned.coverage.as_ref()));
    lines
}

pub(super) fn changes(before: &str, after: &str) -> String {
    let is_new = |line: &&str| !before.lines().any(|known| known == *line) && line.contains(['=', '"']);
    let entries: Vec<&str> = after
        .lines()
        .filter(is_new)
        .filter_map(|line| line.split(" # ").next())
        .map(|entry| entry.trim_matches([' ', ',']))
        .collect();
    match entries.len() {
        0 => "the merge changed nothing".to_owned(),
        count => format!("the merge set {count} entries: {}", entries[..count.min(MOST_NAMED)].join(", ")),
    }
}
