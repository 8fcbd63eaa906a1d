//! For one syscall, which arguments get which answer.

use super::sets::{Set, Sets};
use crate::profile::surfaces::{SURFACES, Surface};
use crate::syscalls::{Action, Rule, Syscalls, Verdict};
use crate::tables::{Arch, errno_name, known_errnos};
use crate::{constants, signatures};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    Kill,
    /// SIGSYS, which a program can catch.
    Trap,
    Errno(i32),
    /// A foreign file leaves it to a tracer, or to which of two rules its runtime prefers.
    Open,
    Allow,
}

impl From<Verdict> for Answer {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Allow => Answer::Allow,
            Verdict::Refuse(errno) | Verdict::Quiet(errno) => Answer::Errno(errno),
            Verdict::Kill => Answer::Kill,
        }
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Answer::Kill => f.write_str("a kill"),
            Answer::Trap => f.write_str("SIGSYS"),
            Answer::Errno(errno) if known_errnos().any(|known| known == errno) => {
                f.write_str(&errno_name(errno))
            }
            Answer::Errno(errno) => write!(f, "errno {errno}"),
            Answer::Open => f.write_str("its runtime's choice"),
            Answer::Allow => f.write_str("through"),
        }
    }
}

/// Disjoint sets, none empty, that together hold all registers.
#[derive(Clone)]
pub struct Answers<'a> {
    pub parts: BTreeMap<Answer, Set<'a>>,
    /// The refused calls that a profile leaves out of the report.
    pub(super) quiet: Set<'a>,
    undecided: Set<'a>,
    none: Set<'a>,
}

impl<'a> Answers<'a> {
    pub fn new(sets: &'a Sets) -> Self {
        Self { parts: BTreeMap::new(), quiet: sets.none(), undecided: !sets.none(), none: sets.none() }
    }

    /// For those of `calls` that have no answer yet.
    pub fn give(&mut self, calls: Set<'a>, answer: Answer) {
        let taken = calls & self.undecided;
        if !taken.is_empty() {
            self.parts.insert(answer, self.with(answer) | taken);
            self.undecided = self.undecided - taken;
        }
    }

    fn refuse(&mut self, calls: Set<'a>, verdict: Verdict) {
        if matches!(verdict, Verdict::Quiet(_)) {
            self.quiet = self.quiet | (calls & self.undecided);
        }
        self.give(calls, verdict.into());
    }

    pub fn with(&self, answer: Answer) -> Set<'a> {
        self.parts.get(&answer).copied().unwrap_or(self.none)
    }

    pub fn perhaps_allowed(&self) -> Set<'a> {
        self.with(Answer::Allow) | self.with(Answer::Open)
    }
}

/// Rules for syscalls, qharden's or another tool's.
pub trait Rules {
    fn answers<'a>(&self, sets: &'a Sets, syscall: &str) -> Answers<'a>;

    /// What is not the case here, and would change the rules of this syscall: a capability, a newer kernel.
    fn suppositions(&self, _syscall: &str) -> BTreeSet<&str> {
        BTreeSet::new()
    }

    fn supposing<'a>(&self, sets: &'a Sets, syscall: &str, _facts: &[&str]) -> Answers<'a> {
        self.answers(sets, syscall)
    }

    /// The names with rules that are no syscall of this architecture, but may be one of another ABI that is open.
    fn alien_names(&self) -> BTreeSet<&str> {
        BTreeSet::new()
    }

    /// The kinds of call that may get through and that have no name.
    fn unnamed(&self) -> BTreeSet<String> {
        BTreeSet::new()
    }
}

/// [`Syscalls::decide`], for all arguments at once.
impl Rules for Syscalls {
    fn answers<'a>(&self, sets: &'a Sets, syscall: &str) -> Answers<'a> {
        let (rules, mut answers) = (self.rules_of(syscall), Answers::new(sets));
        let refuse = |answers: &mut Answers<'a>, calls: Set<'a>, errno: Option<i32>| {
            for quiet in rules.iter().filter(|rule| rule.action == Action::Quiet) {
                answers.refuse(
                    calls & sets.all_of(&quiet.conditions),
                    self.refusal(syscall, errno, Some(quiet)),
                );
            }
            answers.refuse(calls, self.refusal(syscall, errno, None));
        };
        for Rule { action, conditions, errno, .. } in rules {
            match action {
                Action::Kill => answers.give(sets.all_of(conditions), Answer::Kill),
                Action::Deny => refuse(&mut answers, sets.all_of(conditions), *errno),
                Action::Allow => answers.give(sets.all_of(conditions), Answer::Allow),
                Action::Quiet => {}
            }
        }
        refuse(&mut answers, !sets.none(), None);
        answers
    }
}

/// The bits of each register that the kernel does not read.
pub(crate) fn unread_bits(syscall: &str) -> [u64; 6] {
    let arguments = signatures::arguments(syscall);
    std::array::from_fn(|index| arguments.get(index).map_or(0, |argument| !argument.width.mask()))
}

/// The calls that a program can make through these registers, if it fills the unread bits as suits it.
pub fn reachable<'a>(syscall: &str, registers: Set<'a>) -> Set<'a> {
    registers.whatever(unread_bits(syscall))
}

/// The calls that it makes through them when those bits are zero, as the author of a rule assumes.
pub fn plainly<'a>(syscall: &str, registers: Set<'a>) -> Set<'a> {
    if registers.is_full() || registers.is_empty() {
        return registers;
    }
    let unread = (0..).zip(unread_bits(syscall));
    reachable(syscall, unread.fold(registers, |set, (index, mask)| set.where_equal(index, mask, 0)))
}

/// The calls of `syscall` that reach a surface.
pub fn within<'a>(sets: &'a Sets, surface: &Surface, syscall: &str) -> Set<'a> {
    let parts = surface.parts.iter().filter(|part| part.syscall == syscall);
    parts.fold(sets.none(), |all, part| all | sets.all_of(&part.conditions))
}

/// For each syscall, the registers with which these rules may let a program reach a surface.
pub fn reaching<'a>(sets: &'a Sets, rules: &dyn Rules, surface: &Surface) -> Vec<(&'static str, Set<'a>)> {
    let native =
        surface.parts.iter().map(|part| part.syscall).filter(|name| Arch::NATIVE.number(name).is_some());
    let open = |name| (name, within(sets, surface, name) & rules.answers(sets, name).perhaps_allowed());
    BTreeSet::from_iter(native).into_iter().map(open).filter(|(_, calls)| !calls.is_empty()).collect()
}

/// One call that stands for a set.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Witness {
    pub syscall: &'static str,
    pub args: [u64; 6],
    /// With `…` for the arguments that do not matter.
    #[serde(skip)]
    pub text: String,
    /// Which arguments `text` spells out.
    #[serde(skip)]
    pub(super) matters: [bool; 6],
    #[serde(skip)]
    pub danger: Option<&'static str>,
}

/// The most telling member: one that reaches a kernel surface if there is one, and then one with named constants.
pub fn witness(sets: &Sets, syscall: &'static str, calls: Set) -> Option<Witness> {
    if calls.is_empty() {
        return None;
    }
    let parts = SURFACES.iter().flat_map(|surface| surface.parts.iter().map(move |part| (surface, part)));
    let parts = parts.filter(|(_, part)| part.syscall == syscall);
    let met = parts.map(|(surface, part)| (surface, part, calls & sets.all_of(&part.conditions)));
    let hazard = met
        .filter(|(.., calls)| !calls.is_empty())
        .min_by_key(|(surface, part, _)| (!surface.is_singular(), part.probe.is_none()));
    let mut part = hazard.map_or(calls, |(.., calls)| calls);
    let matters: [bool; 6] = std::array::from_fn(|index| {
        let only_it = std::array::from_fn(|other| if other == index { u64::MAX } else { 0 });
        part.whatever(only_it) != part
    });
    let arguments = signatures::arguments(syscall);
    for argument in
        arguments.iter().filter(|argument| argument.family.is_some() && matters[usize::from(argument.index)])
    {
        let (mask, named) =
            (argument.width.mask(), constants::of_family(argument.family).map(|(_, value)| value as u64));
        let named = named.filter(|value| *value != 0 || argument.family == Some("protocol"));
        let mut narrowed = named.map(|value| part.where_equal(argument.index, mask, value & mask));
        part = narrowed.find(|narrowed| !narrowed.is_empty()).unwrap_or(part);
    }
    let args = part.cubes().next()?.values;
    let word = |index: usize| match (matters[index], arguments.get(index)) {
        (false, _) => "…".to_owned(),
        (_, Some(argument)) if args[index] > argument.width.mask() => {
            let low = constants::spell(args[index] & argument.width.mask(), argument.family);
            format!("{:#x}|{low}", args[index] & !argument.width.mask())
        }
        (_, argument) => {
            constants::spell_among(&args, args[index], argument.and_then(|argument| argument.family))
        }
    };
    let shown = matters.iter().rposition(|matters| *matters).map_or(0, |last| last + 1);
    let more = (shown == 0 || shown != arguments.len()).then(|| "…".to_owned());
    let text = format!("{syscall}({})", Vec::from_iter((0..shown).map(word).chain(more)).join(", "));
    let danger = hazard.filter(|(surface, ..)| surface.is_singular()).map(|(surface, ..)| surface.why);
    Some(Witness { syscall, args, text, matters, danger })
}
