//! Findings about what the syscall rules come to.

use super::{Finding, Subject};
use qharden_policy::semantics::calls::{Answer, plainly, reachable, witness};
use qharden_policy::semantics::sets::{Set, Sets};
use qharden_policy::signatures::{self, Width};
use qharden_policy::span::Span;
use qharden_policy::tables::Arch;

/// Syscalls that do one job. A rule for one is worth little while another is open.
const SIBLINGS: [&str; 13] = [
    "open openat openat2 creat",
    "mprotect pkey_mprotect",
    "chmod fchmod fchmodat fchmodat2",
    "chown lchown fchown fchownat",
    "execve execveat",
    "accept accept4",
    "unlink unlinkat",
    "rename renameat renameat2",
    "mkdir mkdirat",
    "mknod mknodat",
    "link linkat",
    "symlink symlinkat",
    "fork vfork clone",
];

/// So many parts of what a rule refuses are looked for in its siblings.
const MOST_PARTS: usize = 100;

const ESSENTIAL: [(&str, &str); 2] = [
    (
        "restart_syscall",
        "the kernel makes this call when a stopped program goes on, so a sleep fails after SIGSTOP or a suspend",
    ),
    (
        "rt_sigreturn",
        "every signal handler returns through it, so the first handled signal crashes the program",
    ),
];

struct Review<'a> {
    sets: &'a Sets,
    subject: &'a Subject,
}

pub(super) fn findings(sets: &Sets, subject: &Subject) -> Vec<Finding> {
    let review = Review { sets, subject };
    let mut findings = Vec::from_iter(review.open_by_default().into_iter().chain(review.any_ioctl()));
    findings.extend(review.siblings().chain(review.essentials()));
    for (_, syscall) in Arch::NATIVE.syscalls() {
        findings.extend(review.wide_comparison(syscall).into_iter().chain(review.overlap(syscall)));
    }
    findings
}

impl<'a> Review<'a> {
    fn registers(&self, syscall: &str) -> Set<'a> {
        match Arch::NATIVE.number(syscall) {
            Some(_) => self.subject.rules().answers(self.sets, syscall).with(Answer::Allow),
            None => self.sets.none(),
        }
    }

    /// A way in through unread bits is a finding of its own.
    fn allowed(&self, syscall: &str) -> Set<'a> {
        plainly(syscall, self.registers(syscall))
    }

    fn is_narrowed(&self, syscall: &str) -> bool {
        let allowed = self.allowed(syscall);
        !allowed.is_empty() && !allowed.is_full()
    }

    fn line(&self, syscall: &str, allows: bool, calls: Set) -> Option<&'a Span> {
        self.subject.line(self.sets, syscall, allows, calls)
    }

    fn any_line(&self, syscall: &str, allows: bool) -> Option<&'a Span> {
        self.line(syscall, allows, !self.sets.none())
    }

    fn open_by_default(&self) -> Option<Finding> {
        let words = [
            "every syscall that the file does not name is allowed",
            "each new kernel adds calls, and they are open from the first day",
            "refuse by default, and list what is allowed",
        ];
        matches!(self.subject, Subject::Foreign(foreign) if foreign.default >= Answer::Open)
            .then(|| Finding::new("default.allow", None, words))
    }

    fn any_ioctl(&self) -> Option<Finding> {
        let words = [
            "ioctl is allowed with any request",
            "it is thousands of calls in one, among them TIOCSTI, which types into the caller's terminal",
            "allow it by a rule that lists the requests, as in args.request = [\"TCGETS\"]",
        ];
        self.allowed("ioctl")
            .is_full()
            .then(|| Finding::new("syscall.ioctl", self.any_line("ioctl", true), words))
    }

    /// The calls of `other` that do what these of `syscall` do. Arguments of one name are the same.
    fn counterparts(&self, syscall: &str, calls: Set<'a>, other: &str) -> Set<'a> {
        let (ours, theirs) = (signatures::arguments(syscall), signatures::arguments(other));
        let creating = (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64;
        let calls = match (other, ours.iter().find(|argument| argument.name == "flags")) {
            ("creat", Some(flags)) => calls.where_equal(flags.index, flags.width.mask(), creating),
            ("clone", _) => return self.sets.equal(0, libc::CLONE_THREAD as u64, 0),
            _ => calls,
        };
        calls.cubes().take(MOST_PARTS).fold(self.sets.none(), |all, cube| {
            let pairs = ours.iter().filter_map(|one| {
                Some((usize::from(one.index), theirs.iter().find(|two| two.name == one.name)?.index))
            });
            all | pairs.fold(!self.sets.none(), |set, (from, to)| {
                set.where_equal(to, cube.masks[from], cube.values[from])
            })
        })
    }

    fn siblings(&self) -> impl Iterator<Item = Finding> {
        let members =
            SIBLINGS.into_iter().flat_map(|family| family.split(' ').map(move |syscall| (syscall, family)));
        // What a rule for `clone` refuses, `fork` cannot do.
        members.filter(|(syscall, _)| *syscall != "clone").filter_map(|(syscall, family)| {
            let refused = !self.allowed(syscall);
            let is_open = |other: &&str| {
                *other != syscall
                    && !(self.counterparts(syscall, refused, other) & self.allowed(other)).is_empty()
            };
            let open = Vec::from_iter(family.split(' ').filter(is_open)).join(" and ");
            let is_narrowed = self.is_narrowed(syscall);
            let place =
                self.any_line(syscall, false).or(self.any_line(syscall, true).filter(|_| is_narrowed));
            let finding = Finding::new(
                format!("rule.sibling:{syscall}"),
                Some(place.filter(|_| !open.is_empty())?),
                [
                    &format!("what is refused to {syscall} can be done with {open}"),
                    "the kernel has several calls for this job, and libc or a program may use any of them",
                    &format!("give {open} the same rule"),
                ],
            );
            Some(if is_narrowed { finding } else { finding.into_note() })
        })
    }

    fn essentials(&self) -> impl Iterator<Item = Finding> {
        ESSENTIAL.into_iter().filter(|(syscall, _)| !self.allowed(syscall).is_full()).map(|(syscall, why)| {
            let words =
                [&format!("{syscall} is not allowed"), why, "allow it; it gives a program nothing new"];
            Finding::new(format!("missing.{syscall}"), self.any_line(syscall, false), words)
        })
    }

    fn wide_comparison(&self, syscall: &'static str) -> Option<Finding> {
        let arguments = signatures::arguments(syscall);
        let lines = self.subject.lines(syscall);
        let (id, registers) = (format!("rule.width:{syscall}"), self.registers(syscall));
        let smuggled = registers - plainly(syscall, registers);
        if let Some(call) = witness(self.sets, syscall, smuggled) {
            let place = self.line(syscall, true, smuggled).or(self.any_line(syscall, false));
            return Some(Finding::new(
                id,
                place,
                [
                    &format!(
                        "{} is allowed, since the rule compares more bits than the kernel reads",
                        call.text
                    ),
                    "the kernel drops the upper bits, so this is the very call that the rules mean to refuse",
                    "compare under a mask of the argument's width, or list the allowed values; `profile import` does so",
                ],
            ));
        }
        if reachable(syscall, registers) != registers {
            return Some(
                Finding::new(
                    id,
                    self.any_line(syscall, true),
                    [
                        &format!(
                            "a rule for {syscall} compares more bits of an argument than the kernel reads"
                        ),
                        "a valid call is refused if the upper bits are set, as they are for a negative int",
                        "compare under a mask of the argument's width",
                    ],
                )
                .into_note(),
            );
        }
        let is_guessed = |line: &&super::super::Line| {
            line.conditions
                .iter()
                .any(|test| test.width == Width::Bits64 && usize::from(test.index) >= arguments.len())
        };
        Some(Finding::new(id, Some(lines.iter().find(is_guessed)?.place), [
            &format!("this compares 64 bits of an argument of {syscall} whose width qharden does not know"),
            "if it is an int, the kernel drops the upper half, and a program can set that half to evade the rule",
            "look up the argument's type, and compare 32 bits of an int",
        ]).into_note())
    }

    fn overlap(&self, syscall: &'static str) -> Option<Finding> {
        let open = self.subject.rules().answers(self.sets, syscall).with(Answer::Open);
        let call = witness(self.sets, syscall, open)?;
        Some(Finding::new(
            format!("rule.overlap:{syscall}"),
            Some(self.line(syscall, false, open)?),
            [
                &format!("{} is both allowed and refused", call.text),
                "the format does not say which rule wins, so the refusal may have no effect",
                "make the rules disjoint",
            ],
        ))
    }
}
