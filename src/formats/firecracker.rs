//! The JSON of Firecracker and of the seccompiler crate: one filter for each kind of thread.

use super::json::File;
use super::{Comparison, Entry, Foreign, terms};
use qharden_policy::error::{Error, Result};
use qharden_policy::semantics::calls::{Answer, Rules};
use qharden_policy::semantics::sets::{Cube, Sets};
use qharden_policy::signatures::Width;
use qharden_policy::syscalls::{Condition, Refusal, Syscalls};
use qharden_policy::tables::Arch;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const MOST_THREADS: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a thread's filter")]
struct Filter<'a> {
    #[serde(alias = "mismatch_action")]
    default_action: Action,
    #[serde(alias = "match_action")]
    filter_action: Action,
    #[serde(borrow)]
    filter: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a rule")]
struct Rule<'a> {
    #[serde(borrow)]
    syscall: &'a RawValue,
    args: Option<Vec<Argument>>,
    comment: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a test of an argument")]
struct Argument {
    index: u8,
    #[serde(rename = "type")]
    size: Size,
    op: Comparison,
    val: u64,
    comment: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Size {
    Dword,
    Qword,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Allow,
    Log,
    Errno(u16),
    Trap,
    KillProcess,
    KillThread,
    Trace(serde::de::IgnoredAny),
}

impl Action {
    fn answer(self) -> Answer {
        match self {
            Action::Allow | Action::Log => Answer::Allow,
            Action::Errno(errno) => Answer::Errno(errno.into()),
            Action::Trap => Answer::Trap,
            Action::KillProcess | Action::KillThread => Answer::Kill,
            Action::Trace(_) => Answer::Open,
        }
    }

    fn note(self) -> Option<&'static str> {
        match self {
            Action::Log => Some("calls with the action `log` are allowed, and not logged"),
            Action::KillThread => Some("a kill ends the whole run, not one thread"),
            _ => None,
        }
    }
}

impl Argument {
    fn condition(&self) -> Result<Condition, String> {
        let width = match self.size {
            Size::Dword => Width::Bits32,
            Size::Qword => Width::Bits64,
        };
        self.op.condition(self.index, width, self.val)
    }
}

pub(super) fn read(file: &File) -> Result<Vec<Foreign>> {
    let threads: BTreeMap<String, Filter> = file.top()?;
    if threads.len() > MOST_THREADS {
        return Err(Error::at(file.start.clone(), format!("more than {MOST_THREADS} threads")));
    }
    let mut filters = Vec::new();
    for (thread, Filter { default_action, filter_action, filter }) in threads {
        let mut foreign =
            Foreign { thread: Some(thread), ..Foreign::new(file.start.clone(), default_action.answer()) };
        foreign
            .notes
            .extend([default_action, filter_action].into_iter().filter_map(Action::note).map(str::to_owned));
        for raw in filter {
            let rule: Rule = file.parse(raw)?;
            let (place, args) = (file.place(rule.syscall), rule.args.unwrap_or_default());
            let conditions = args.iter().map(Argument::condition).collect::<Result<_, _>>();
            let conditions = conditions.map_err(|cause| Error::at(place.clone(), cause))?;
            let comment = rule.comment.or_else(|| args.into_iter().find_map(|argument| argument.comment));
            let entry = Entry {
                answer: filter_action.answer(),
                conditions,
                place,
                comment,
                depends: Default::default(),
            };
            foreign.add(&file.parse::<String>(rule.syscall)?, entry)?;
        }
        filters.push(foreign);
    }
    Ok(filters)
}

pub(super) fn write(policy: &Syscalls, thread: &str) -> Result<Value> {
    let filter = Sets::with(|sets| {
        let mut filter = Vec::new();
        for (name, rules) in policy.rules.iter().filter(|(name, _)| Arch::NATIVE.number(name).is_some()) {
            let allowed = policy.answers(sets, name).with(Answer::Allow);
            if allowed.is_full() {
                filter.push(json!({ "syscall": name }));
                continue;
            }
            let cubes = terms::of(sets, allowed, rules).ok_or_else(|| terms::too_many(name))?;
            filter.extend(cubes.iter().map(|cube| json!({ "syscall": name, "args": arguments(cube) })));
        }
        Ok(filter)
    })??;
    // The format has one answer for every refusal, and libc does without `clone3` only on ENOSYS.
    let default = match policy.default {
        Refusal::Errno => json!({ "errno": libc::ENOSYS }),
        Refusal::Kill => json!("kill_process"),
    };
    Ok(json!({ thread: { "default_action": default, "filter_action": "allow", "filter": filter } }))
}

fn arguments(cube: &Cube) -> Vec<Value> {
    let test = |index: usize| {
        let mask = cube.masks[index];
        let size = if mask <= Width::Bits32.mask() { "dword" } else { "qword" };
        let is_whole = [Width::Bits32.mask(), u64::MAX].contains(&mask);
        let op = if is_whole { json!("eq") } else { json!({ "masked_eq": mask }) };
        (mask != 0).then(|| json!({ "index": index, "type": size, "op": op, "val": cube.values[index] }))
    };
    (0..6).filter_map(test).collect()
}
