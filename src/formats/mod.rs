//! Other tools' seccomp policies: reading them, and converting in both directions.

mod annotations;
pub(crate) mod export;
mod firecracker;
pub(crate) mod import;
mod json;
mod oci;
mod systemd;
mod terms;
#[cfg(test)]
mod tests;

use qharden_policy::error::{Error, Result};
use qharden_policy::profile::source::{Source, appearance};
use qharden_policy::semantics::calls::{Answer, Answers, Rules};
use qharden_policy::semantics::sets::Sets;
use qharden_policy::signatures::Width;
use qharden_policy::span::Span;
use qharden_policy::syscalls::{Condition, Test};
use qharden_policy::tables::Arch;
use qharden_policy::text::{quoted, suggest_or_list};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

/// Docker's default has a tenth of this. A rule counts once for each syscall that it names.
const MOST_ENTRIES: usize = 10_000;

/// What a file's meaning depends on, besides this host's architecture and kernel.
#[derive(Clone, Debug, Default)]
pub(crate) struct Setting {
    pub(crate) capabilities: Vec<String>,
    pub(crate) thread: Option<String>,
}

/// One rule for one syscall.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) answer: Answer,
    /// At the width that the file compares, which need not be the kernel's.
    pub(crate) conditions: Vec<Condition>,
    pub(crate) place: Span,
    comment: Option<String>,
    depends: Rc<Dependence>,
}

/// Capabilities that are not held, and kernels newer than this one.
#[derive(Debug, Default)]
struct Dependence {
    /// The rule applies only with all of these.
    needs: Vec<String>,
    /// And with none of these.
    unless: Vec<String>,
}

/// One filter of a foreign file.
#[derive(Clone, Debug)]
pub(crate) struct Foreign {
    pub(crate) start: Span,
    pub(crate) thread: Option<String>,
    pub(crate) default: Answer,
    /// By the name as it is written, which is how the runtimes look it up.
    entries: BTreeMap<String, Vec<Entry>>,
    count: usize,
    unnamed: BTreeSet<String>,
    /// What the file says beyond the rules that apply here.
    notes: Vec<String>,
}

impl Foreign {
    fn new(start: Span, default: Answer) -> Self {
        let unknown = (default >= Answer::Open).then(|| "every call that qharden has no name for".to_owned());
        let (entries, notes) = Default::default();
        Self {
            start,
            thread: None,
            default,
            entries,
            count: 0,
            unnamed: unknown.into_iter().collect(),
            notes,
        }
    }

    /// Every filter of a file, or that of the thread which the setting names. The format is told by the content.
    pub(crate) fn read(source: &Source, setting: &Setting) -> Result<Vec<Self>> {
        let kind = appearance(&source.text);
        if kind != Some("JSON") {
            let is_toml = || source.text.parse::<toml::Table>().is_ok_and(|table| !table.is_empty());
            let kind = kind.or_else(|| is_toml().then_some("TOML, as a profile of qharden's is"));
            let kind = kind.map_or("is empty, or plain text".to_owned(), |kind| format!("looks like {kind}"));
            return Err(Error::at(source.start(), format!("this {kind}; {KNOWN}")));
        }
        let file = json::File::new(source);
        let top = file.members(file.top()?)?;
        let linux = top.get("linux").map(|linux| file.members(linux)).transpose()?.unwrap_or_default();
        let is_filter = |raw| file.members(raw).is_ok_and(|members| members.contains_key("filter"));
        let filters = if top.contains_key("defaultaction") || top.contains_key("syscalls") {
            vec![oci::read(&file, file.top()?, setting)?]
        } else if let Some(seccomp) = linux.get("seccomp") {
            vec![oci::read(&file, file.parse(seccomp)?, setting)?]
        } else if top.values().any(|raw| is_filter(raw)) {
            firecracker::read(&file)?
        } else {
            let keys = qharden_policy::text::some_of(&Vec::from_iter(top.keys().map(quoted)), 5);
            return Err(Error::at(
                source.start(),
                format!("this is JSON of another kind, with the keys [{keys}]; {KNOWN}"),
            ));
        };
        let threads = Vec::from_iter(filters.iter().filter_map(|filter| filter.thread.as_deref()));
        match setting.thread.as_deref().filter(|_| !threads.is_empty()) {
            Some(name) if !threads.contains(&name) => Err(Error::input(format!(
                "{} has no thread {}{}",
                quoted(&source.label),
                quoted(name),
                suggest_or_list(name, &threads)
            ))),
            Some(_) => Ok(filters.into_iter().filter(|filter| filter.thread == setting.thread).collect()),
            None => Ok(filters),
        }
    }

    /// Those that apply here.
    pub(crate) fn entries_of(&self, syscall: &str) -> Vec<&Entry> {
        self.entries_supposing(syscall, &[])
    }

    fn entries_supposing(&self, syscall: &str, facts: &[&str]) -> Vec<&Entry> {
        let holds = |fact: &String| facts.contains(&fact.as_str());
        let entries = self.entries.get(syscall).into_iter().flatten();
        entries
            .filter(|entry| entry.depends.needs.iter().all(holds) && !entry.depends.unless.iter().any(holds))
            .collect()
    }

    /// The rule that beats all others of its syscall: the first without conditions.
    pub(crate) fn overriding(&self, syscall: &str) -> Option<&Entry> {
        self.entries_of(syscall).into_iter().find(|entry| entry.conditions.is_empty())
    }

    pub(crate) fn in_force(&self, syscall: &str) -> Vec<&Entry> {
        self.overriding(syscall).map_or_else(|| self.entries_of(syscall), |entry| vec![entry])
    }

    /// The refusals that name no syscall of this architecture, where the default would let a misspelt one through.
    pub(crate) fn idle_refusals(&self) -> Vec<(&str, &Entry)> {
        let names = self.alien_names().into_iter().filter(|_| self.default >= Answer::Open);
        names
            .filter_map(|name| {
                Some((name, self.entries_of(name).into_iter().find(|entry| entry.answer < Answer::Open)?))
            })
            .collect()
    }

    fn add(&mut self, name: &str, entry: Entry) -> Result<()> {
        self.count += 1;
        if self.count > MOST_ENTRIES {
            return Err(Error::at(
                entry.place,
                format!("more than {MOST_ENTRIES} rules, which no filter has room for"),
            ));
        }
        self.entries.entry(name.to_owned()).or_default().push(entry);
        Ok(())
    }
}

const KNOWN: &str = "qharden reads the seccomp JSON of OCI runtimes, Docker, Podman and Firecracker";

impl Rules for Foreign {
    fn answers<'a>(&self, sets: &'a Sets, syscall: &str) -> Answers<'a> {
        self.supposing(sets, syscall, &[])
    }

    fn supposing<'a>(&self, sets: &'a Sets, syscall: &str, facts: &[&str]) -> Answers<'a> {
        let (mut answers, entries) = (Answers::new(sets), self.entries_supposing(syscall, facts));
        if let Some(entry) = entries.iter().find(|entry| entry.conditions.is_empty()) {
            answers.give(!sets.none(), entry.answer);
            return answers;
        }
        let mut matched = BTreeMap::new();
        for entry in entries {
            let calls = matched.entry(entry.answer).or_insert(sets.none());
            *calls = *calls | sets.all_of(&entry.conditions);
        }
        let union = |is_wanted: fn(Answer) -> bool| {
            let wanted = matched.iter().filter(|(answer, _)| is_wanted(**answer));
            wanted.fold(sets.none(), |all, (_, calls)| all | *calls)
        };
        // Which of two rules with conditions wins depends on how libseccomp happens to order its tree.
        answers.give(
            union(|answer| answer >= Answer::Open) & union(|answer| answer < Answer::Open),
            Answer::Open,
        );
        matched.into_iter().for_each(|(answer, calls)| answers.give(calls, answer));
        answers.give(!sets.none(), self.default);
        answers
    }

    fn suppositions(&self, syscall: &str) -> BTreeSet<&str> {
        let entries = self.entries.get(syscall).into_iter().flatten();
        entries
            .flat_map(|entry| entry.depends.needs.iter().chain(&entry.depends.unless))
            .map(String::as_str)
            .collect()
    }

    fn alien_names(&self) -> BTreeSet<&str> {
        let mut names = BTreeSet::from_iter(self.entries.keys().map(String::as_str));
        Arch::NATIVE.syscalls().for_each(|(_, native)| _ = names.remove(native));
        names
    }

    fn unnamed(&self) -> BTreeSet<String> {
        self.unnamed.clone()
    }
}

/// The comparisons that both formats have.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
enum Comparison {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    MaskedEq(u64),
}

impl Comparison {
    fn condition(self, index: u8, width: Width, value: u64) -> Result<Condition, String> {
        let (mask, value) = (width.mask(), value & width.mask());
        let never = Test::OneOf { mask, values: Vec::new() };
        let test = match self {
            Comparison::Eq => Test::OneOf { mask, values: vec![value] },
            Comparison::Ne => Test::NoneOf { mask, values: vec![value] },
            Comparison::Lt => value.checked_sub(1).map_or(never, |max| Test::Range { min: 0, max }),
            Comparison::Le => Test::Range { min: 0, max: value },
            Comparison::Gt if value == mask => never,
            Comparison::Gt => Test::Range { min: value + 1, max: mask },
            Comparison::Ge => Test::Range { min: value, max: mask },
            Comparison::MaskedEq(bits) => Test::OneOf { mask: bits & mask, values: vec![value & bits] },
        };
        match index {
            0..6 => Ok(Condition { index, width, test }),
            _ => Err(format!("a syscall has the arguments 0 to 5, not {index}")),
        }
    }
}

/// The result of a conversion.
pub(crate) struct Converted {
    pub(crate) content: Vec<u8>,
    /// What it allows and its source does not.
    pub(crate) looser: Vec<String>,
    /// What else is not carried over.
    pub(crate) notes: Vec<String>,
}
