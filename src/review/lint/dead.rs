//! Entries whose removal would change nothing.

use super::{Finding, Subject};
use crate::formats::Foreign;
use qharden_policy::profile::outline::{Clause, Outline};
use qharden_policy::profile::rules::Joining;
use qharden_policy::semantics::calls::{Answer, Rules};
use qharden_policy::semantics::sets::Sets;
use qharden_policy::syscalls::Action;
use qharden_policy::tables::Arch;
use qharden_policy::text::{quoted, suggest};
use std::collections::BTreeMap;

/// The work grows with the square of this.
const MOST_CLAUSES_OF_A_SYSCALL: usize = 256;

const MISLEADS: &str = "a reader takes the profile to do what this says, and it does not";
const NEVER: [&str; 2] = ["no call matches this rule", "correct its tests, all of which must hold at once"];

pub(super) fn findings(sets: &Sets, subject: &Subject) -> Vec<Finding> {
    match subject {
        Subject::Profile(outline) => in_profile(sets, outline),
        Subject::Foreign(foreign) => in_foreign(sets, foreign),
    }
}

fn in_foreign(sets: &Sets, foreign: &Foreign) -> Vec<Finding> {
    let mut findings = Vec::from_iter(foreign.idle_refusals().into_iter().map(|(name, entry)| {
        let hint = suggest(name, Arch::NATIVE.syscalls().map(|(_, name)| name), "it may be one of another");
        let message = format!("{} is no syscall of this architecture{hint}", quoted(name));
        let words = [&message, "the runtimes skip a name that they do not know", "check its spelling"];
        Finding::new(format!("rule.dead:{name}"), Some(&entry.place), words).into_note()
    }));
    for (_, syscall) in Arch::NATIVE.syscalls() {
        let winner = foreign.overriding(syscall);
        for entry in foreign.entries_of(syscall) {
            let id = format!("rule.dead:{syscall}");
            let is_repeat = |answer| entry.answer == answer && entry.conditions.is_empty();
            if let Some(winner) = winner.filter(|winner| !is_repeat(winner.answer)) {
                let message = format!("this rule for {syscall} is shadowed by the one at {}", winner.place);
                let fix = "remove one of them; the first rule without arguments beats all others";
                findings.push(Finding::new(id, Some(&entry.place), [&message, MISLEADS, fix]));
            } else if sets.all_of(&entry.conditions).is_empty() {
                findings.push(Finding::new(id, Some(&entry.place), [NEVER[0], MISLEADS, NEVER[1]]));
            }
        }
    }
    findings
}

/// An entry is judged in its own file and that file's ancestors: a child may overrule it on purpose.
fn in_profile(sets: &Sets, outline: &Outline) -> Vec<Finding> {
    let mut live: BTreeMap<&str, Vec<&Clause>> = BTreeMap::new();
    outline.clauses.iter().for_each(|clause| live.entry(clause.syscall).or_default().push(clause));
    let mut findings = Vec::new();
    for (syscall, clauses) in live.iter().filter(|(_, clauses)| clauses.len() > MOST_CLAUSES_OF_A_SYSCALL) {
        let message = format!(
            "{syscall} has more than {MOST_CLAUSES_OF_A_SYSCALL} rules, so dead ones are not looked for"
        );
        let words = [&message, "nobody can review that many", "join them, with lists of values"];
        findings.push(Finding::new(
            format!("rule.many:{syscall}"),
            clauses.last().map(|clause| &clause.place),
            words,
        ));
    }
    // From the last, so that of two alike the second is named, and the first is not.
    for entry in
        outline.clauses.chunk_by(|a, b| a.place.is(&b.place)).rev().filter(|entry| !entry[0].is_built_in)
    {
        let first = &entry[0];
        let is_idle = |clause: &Clause| {
            let known =
                || live[clause.syscall].iter().copied().filter(|other| other.generation <= first.generation);
            let others = known().filter(|other| !other.place.is(&first.place));
            let without = || outline.with_only(others).answers(sets, clause.syscall);
            live[clause.syscall].len() <= MOST_CLAUSES_OF_A_SYSCALL
                && match clause.rule.action {
                    // A refusal of what is not allowed still binds the profiles that extend this one.
                    Action::Deny | Action::Kill => sets.all_of(&clause.rule.conditions).is_empty(),
                    Action::Quiet => {
                        (sets.all_of(&clause.rule.conditions) - without().with(Answer::Allow)).is_empty()
                    }
                    Action::Allow => {
                        outline.with_only(known()).answers(sets, clause.syscall).with(Answer::Allow)
                            == without().with(Answer::Allow)
                    }
                }
        };
        if entry.iter().all(is_idle) {
            entry.iter().for_each(|clause| {
                live.entry(clause.syscall).or_default().retain(|other| !other.place.is(&first.place))
            });
            let others = Vec::from_iter(
                live[first.syscall].iter().copied().filter(|other| other.generation <= first.generation),
            );
            findings.push(explain(sets, outline, entry, &others));
        }
    }
    findings.reverse();
    findings
}

fn explain(sets: &Sets, outline: &Outline, entry: &[Clause], others: &[&Clause]) -> Finding {
    let (clause, syscall) = (&entry[0], entry[0].syscall);
    let finding = |message: &str, fix: &str| {
        let written = clause.place.excerpt()[1].trim_matches(['"', '\'']).to_lowercase();
        Finding::new(format!("rule.dead:{written}"), Some(&clause.place), [message, MISLEADS, fix])
    };
    let redundant = |message: &str| {
        Finding { why: "it makes the profile longer to review".to_owned(), ..finding(message, "remove it") }
            .into_note()
    };
    let matched = sets.all_of(&clause.rule.conditions);
    let allowed = outline.with_only(others.iter().copied()).answers(sets, syscall).with(Answer::Allow);
    let meets = |other: &&&Clause| !(sets.all_of(&other.rule.conditions) & matched).is_empty();
    let refusing = others.iter().filter(|other| other.rule.action < Action::Allow).find(meets);
    let allowing = others.iter().filter(|other| other.rule.action == Action::Allow).rfind(meets);
    let narrowing = others.iter().rfind(|other| other.joining == Joining::Narrowing);
    match (refusing, allowing) {
        _ if matched.is_empty() => finding(NEVER[0], NEVER[1]),
        _ if clause.rule.action == Action::Quiet => {
            redundant("these calls are allowed, so no refusal is left to be quiet")
        }
        (Some(other), _) if (matched & allowed).is_empty() => finding(
            &format!("this is shadowed by the refusal at {}", other.place),
            "remove one of them; a refusal beats any allow, in whatever order",
        ),
        _ if clause.joining == Joining::Listed
            && narrowing.is_some_and(|other| other.generation == clause.generation) =>
        {
            redundant(&format!("this file's rule for {syscall} replaces this entry"))
        }
        (_, Some(other))
            if clause.joining == Joining::Narrowing
                && !(allowed - matched).is_empty()
                && other.generation < clause.generation =>
        {
            finding(
                &format!(
                    "this rule narrows nothing: the rule at {} already allows these calls, and more stay allowed",
                    other.place
                ),
                "rules add to each other; to take calls away, write a rule with action = \"deny\" and `not`",
            )
        }
        (_, Some(other)) if allowed.is_full() && !matched.is_full() => finding(
            &format!("this rule narrows nothing: {} allows {syscall} with any arguments", other.place),
            "remove one of them",
        ),
        (_, Some(other)) => redundant(&format!("this is allowed already, at {}", other.place)),
        (_, None) => redundant("this has no effect"),
    }
}
