//! Findings about kernel surfaces.

use super::{Finding, Subject};
use crate::review::surface::opening;
use qharden_policy::profile::outline::Outline;
use qharden_policy::profile::surfaces::{Part, SURFACES, Surface};
use qharden_policy::semantics::calls::{Answer, plainly, reaching, witness};
use qharden_policy::semantics::sets::{Set, Sets};
use qharden_policy::syscalls::Action;
use qharden_policy::tables::Arch;

/// A syscall, and those whose argument rules it gets around.
const UNDOERS: [(&str, &str); 4] = [
    ("io_uring_setup", "socket connect bind openat open setxattr madvise"),
    ("clone3", "clone"),
    ("unshare", "clone"),
    ("setns", "clone"),
];

pub(super) fn findings(sets: &Sets, subject: &Subject, is_strict: bool) -> Vec<Finding> {
    let (mut findings, mut left_open) = (Vec::new(), Vec::new());
    for surface in SURFACES.iter() {
        let probed = surface.parts.iter().filter(|_| surface.is_singular());
        let own = Vec::from_iter(probed.filter_map(|part| of_part(sets, subject, surface, part)));
        if let Some(open) = opening(sets, subject, surface).filter(|_| own.is_empty()) {
            let message = format!("the kernel surface {} is open, as to {}", surface.name, open.call);
            let fix = fix(subject, surface, "move to version 2 with `qharden profile upgrade`");
            left_open.push(
                Finding::new(surface.id(), open.place.as_ref(), [&message, surface.why, fix]).about(surface),
            );
        }
        findings.extend(own);
    }
    let Some(outline) = subject.outline() else { return findings };
    findings.extend(idle_entries(sets, outline));
    // One note for those that are open only because the profile is of version 1.
    let (named, by_default): (Vec<_>, Vec<_>) = left_open.into_iter().partition(|finding| {
        is_strict || finding.surface.is_some_and(|surface| subject.naming(surface).is_some())
    });
    findings.extend(named.into_iter().map(|finding| if is_strict { finding } else { finding.into_note() }));
    let names = Vec::from_iter(by_default.iter().filter_map(|finding| Some(finding.surface?.name)));
    let words = [
        &format!("in version 1, these kernel surfaces are open: {}", names.join(", ")),
        "few programs need them, and exploits of the kernel often do",
        "move to version 2 with `qharden profile upgrade`",
    ];
    findings.extend(
        (!names.is_empty()).then(|| Finding::new("version", outline.keys.get("version"), words).into_note()),
    );
    findings
}

fn fix(subject: &Subject, surface: &Surface, otherwise: &'static str) -> &'static str {
    subject.naming(surface).map_or(otherwise, |_| "remove it from kernel.allow")
}

/// A way in through unread bits is a finding of its own.
fn allowed<'a>(sets: &'a Sets, subject: &Subject, syscall: &str) -> Set<'a> {
    match Arch::NATIVE.number(syscall) {
        Some(_) => plainly(syscall, subject.rules().answers(sets, syscall).with(Answer::Allow)),
        None => sets.none(),
    }
}

/// These fail a profile of either version.
fn of_part(sets: &Sets, subject: &Subject, surface: &'static Surface, part: &Part) -> Option<Finding> {
    let (id, syscall) = (part.probe.as_ref()?, part.syscall);
    let all = allowed(sets, subject, syscall);
    let calls = sets.all_of(&part.conditions) & all;
    // An ioctl with any request is one finding.
    let example = witness(sets, syscall, calls).filter(|_| !(syscall == "ioctl" && all.is_full()))?.text;
    let undone = UNDOERS.iter().filter(|(undoer, _)| *undoer == syscall).flat_map(|(_, all)| all.split(' '));
    let is_narrowed = |other: &&str| {
        let calls = allowed(sets, subject, other);
        !calls.is_empty() && !calls.is_full()
    };
    let message = match undone.into_iter().find(is_narrowed) {
        Some(other) => format!("{syscall} is allowed, and gets around the argument rules of {other}"),
        None if calls.is_full() => format!("{syscall} is allowed"),
        None => format!("{example} is allowed"),
    };
    let otherwise = match syscall {
        "clone3" => "leave it out: refused with ENOSYS, it makes libc use clone",
        _ if part.conditions.is_empty() => "remove it, or deny it",
        _ => "allow the call only with the arguments that the program needs",
    };
    let place = subject.naming(surface).or(subject.line(sets, syscall, true, calls));
    Some(Finding::new(id, place, [&message, surface.why, fix(subject, surface, otherwise)]).about(surface))
}

/// What a reader would take to be allowed, and is not.
fn idle_entries(sets: &Sets, outline: &Outline) -> Vec<Finding> {
    let (policy, mut findings) = (&*outline.policy.syscalls, Vec::new());
    let own = outline.clauses.chunk_by(|a, b| a.place.is(&b.place)).filter_map(|entry| match entry {
        [only] if !only.is_built_in && only.rule.action == Action::Allow => Some(only),
        _ => None,
    });
    for clause in own {
        let calls = sets.all_of(&clause.rule.conditions);
        let is_within = |surface: &&Surface| {
            let inside = qharden_policy::semantics::calls::within(sets, surface, clause.syscall);
            !calls.is_empty() && (calls - inside).is_empty() && surface.is_closed_by(policy)
        };
        findings.extend(SURFACES.iter().find(is_within).map(|surface| {
            let message = format!("this has no effect, since the kernel surface {} is closed", surface.name);
            let fix = format!("remove it; or set {}, which lets this stand", surface.line());
            Finding::new(
                format!("rule.closed:{}", clause.syscall),
                Some(&clause.place),
                [&message, surface.why, &fix],
            )
        }));
    }
    for surface in SURFACES.iter().filter(|surface| surface.is_named_by(policy)) {
        let message = format!("this has no effect, since [syscalls] refuses all of {}", surface.name);
        let words = [&message, "a refusal beats any allow", "remove one of them"];
        let place = outline.keys.get(&format!("kernel.allow.{}", surface.name));
        let finding = Finding::new(format!("rule.dead:{}", surface.name), place, words).into_note();
        findings.extend(reaching(sets, policy, surface).is_empty().then_some(finding));
    }
    findings
}
