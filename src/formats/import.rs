//! From a foreign filter to a profile that allows no more than it does.

use super::{Converted, Entry, Foreign, terms};
use qharden_policy::error::{Error, Result};
use qharden_policy::profile::arguments;
use qharden_policy::profile::rules::canonicalize;
use qharden_policy::semantics::calls::{Answer, Rules, plainly, reachable};
use qharden_policy::semantics::compare;
use qharden_policy::semantics::sets::{Cube, Sets};
use qharden_policy::signatures::{self, Width};
use qharden_policy::syscalls::{Action, Condition, Refusal, Rule, Syscalls, Test};
use qharden_policy::tables::{Arch, known_errnos};
use qharden_policy::text::{printable, quoted, some_of};
use qharden_policy::{Policy, constants};
use toml::{Table, Value};

/// Of several threads' filters it takes the one with the most rules, and says so.
pub(crate) fn profile(filters: &[Foreign]) -> Result<Converted> {
    let foreign =
        filters.iter().max_by_key(|filter| filter.count).expect("a file that was read has a filter");
    let mut policy = Policy::load("base")?;
    policy.syscalls = Sets::with(|sets| translate(sets, foreign))??.into();
    let name = std::path::Path::new(&*foreign.start.file).file_name().unwrap_or_default().to_string_lossy();
    policy.description = Some(format!("The syscalls of {name}, with the paths and limits of `base`"));
    let text = policy.to_toml();

    // The text is what the user gets, so it is the text that is compared.
    let loaded = Policy::from_toml("imported", &text)?;
    qharden_policy::seccomp::standalone(&loaded.syscalls, Arch::NATIVE)?;
    let difference = compare::syscalls(foreign, &*loaded.syscalls)?;
    if let Some(gain) = difference.looser.first() {
        return Err(Error::input(format!(
            "cannot import this exactly: the profile would also allow {}",
            gain.what
        )));
    }
    let others =
        filters.iter().filter(|other| other.thread != foreign.thread).flat_map(|other| &other.thread);
    let mut notes = Vec::from_iter(others.map(|other| {
        let taken = quoted(foreign.thread.as_deref().unwrap_or_default());
        format!("the thread {} is left out, as this is {taken}; choose with --thread", quoted(other))
    }));
    notes.extend(foreign.notes.iter().cloned());
    let idle = Vec::from_iter(foreign.idle_refusals().into_iter().map(|(name, _)| quoted(name)));
    notes.extend(
        (!idle.is_empty()).then(|| format!("refusals of what is no syscall here: {}", some_of(&idle, 40))),
    );
    notes.extend(difference.tighter.iter().map(|gain| format!("only the file allows {}", gain.what)));
    notes.extend(difference.other.iter().map(|change| format!("the profile {change}")));
    let comments = notes.iter().map(|note| format!("# - {}\n", printable(note).replace('\n', " ")));
    let heading = if notes.is_empty() { "" } else { "# Not carried over:\n" };
    let content = format!("{heading}{}{text}", String::from_iter(comments)).into_bytes();
    Ok(Converted { content, looser: Vec::new(), notes })
}

fn known(errno: i32) -> Option<i32> {
    known_errnos().find(|known| *known == errno)
}

fn translate(sets: &Sets, foreign: &Foreign) -> Result<Syscalls> {
    let mut policy = Syscalls::default();
    match foreign.default {
        Answer::Kill | Answer::Trap => policy.default = Refusal::Kill,
        Answer::Errno(errno) => policy.errno = known(errno).unwrap_or(policy.errno),
        Answer::Open | Answer::Allow => {}
    }
    for (_, syscall) in Arch::NATIVE.syscalls() {
        let allowed = foreign.answers(sets, syscall).with(Answer::Allow);
        let (least, most) = (plainly(syscall, allowed), reachable(syscall, allowed));
        let is_faithful = |rules: &Vec<Rule>| {
            let alone = Syscalls { rules: [(syscall, rules.clone())].into(), ..policy };
            let ours = alone.answers(sets, syscall).with(Answer::Allow);
            (least - ours).is_empty() && (ours - most).is_empty()
        };
        let from_the_set = || {
            let cubes = terms::of(sets, least, &[])?;
            cubes.iter().map(|cube| with_conditions(Rule::default(), syscall, &conditions_of(cube))).collect()
        };
        let mut rules = rule_by_rule(sets, foreign, syscall).filter(is_faithful).or_else(from_the_set).ok_or_else(|| {
            let place = foreign.in_force(syscall).first().map_or(&foreign.start, |entry| &entry.place).clone();
            Error::at(place, format!("the rules for {syscall} are too intricate for a profile, or compare a pointer; simplify them"))
        })?;
        canonicalize(&mut rules);
        if !rules.is_empty() {
            policy.rules.insert(syscall, rules);
        }
    }
    Ok(policy)
}

/// The file's own rules, where each can be spelled in a profile.
fn rule_by_rule(sets: &Sets, foreign: &Foreign, syscall: &str) -> Option<Vec<Rule>> {
    let rule = |Entry { answer, conditions, comment, .. }: &Entry| {
        let (action, errno) = match *answer {
            Answer::Allow => (Action::Allow, None),
            Answer::Kill | Answer::Trap => (Action::Kill, None),
            // ENOSYS is how a file tells libc to fall back, which is nothing to report.
            Answer::Errno(libc::ENOSYS) if conditions.is_empty() => (Action::Quiet, Some(libc::ENOSYS)),
            Answer::Errno(errno) => (Action::Deny, known(errno)),
            Answer::Open => (Action::Deny, None),
        };
        with_conditions(
            Rule { action, errno, reason: comment.clone(), ..Rule::default() },
            syscall,
            conditions,
        )
    };
    let entries =
        foreign.in_force(syscall).into_iter().filter(|entry| !sets.all_of(&entry.conditions).is_empty());
    let by_default =
        (foreign.default == Answer::Allow && foreign.overriding(syscall).is_none()).then(Rule::default);
    let mut rules: Vec<Rule> = entries.map(rule).chain(by_default.map(Some)).collect::<Option<_>>()?;
    canonicalize(&mut rules);
    Some(rules)
}

fn conditions_of(cube: &Cube) -> Vec<Condition> {
    let condition = |index: usize| Condition {
        index: index as u8,
        width: Width::Bits64,
        test: Test::OneOf { mask: cube.masks[index], values: vec![cube.values[index]] },
    };
    (0..6).filter(|index| cube.masks[*index] != 0).map(condition).collect()
}

/// Spells the conditions as a profile does, cut to the bits that the kernel reads, and parses that.
fn with_conditions(mut rule: Rule, syscall: &str, conditions: &[Condition]) -> Option<Rule> {
    for Condition { index, width, test } in conditions {
        let argument = signatures::arguments(syscall).get(usize::from(*index)).copied();
        let read = argument.map_or(*width, |argument| argument.width).mask();
        let spell = |value: u64| {
            let text = constants::spell(value & read, argument.and_then(|argument| argument.family));
            text.parse::<i64>().map_or(text.into(), Value::from)
        };
        let bits = |mask: u64| Value::from(format!("{:#x}", mask & read));
        let mut tests = Table::new();
        match test {
            Test::OneOf { mask, values } | Test::NoneOf { mask, values } => {
                let key = if matches!(test, Test::OneOf { .. }) { "equals" } else { "not" };
                tests.insert(key.to_owned(), spell(*values.first()?));
                tests.extend((mask & read != read).then(|| ("mask".to_owned(), bits(*mask))));
                if mask & read != read && values[0] == 0 {
                    tests.insert(key.to_owned(), 0.into());
                }
            }
            Test::Range { min, max } => {
                tests.insert("min".to_owned(), spell(Some(*min).filter(|min| *min <= read)?));
                tests.extend((*max < read).then(|| ("max".to_owned(), spell(*max))));
            }
        }
        tests.extend(argument.is_none().then(|| ("width".to_owned(), width.bits().into())));
        let written = tests.get("equals").filter(|_| tests.len() == 1).cloned().unwrap_or(tests.into());
        let key = argument.map_or_else(|| format!("arg{index}"), |argument| argument.name.to_owned());
        rule.conditions.extend(arguments::conditions(syscall, &key, &written).ok()?);
        if rule.written.insert(key, written).is_some() {
            return None;
        }
    }
    rule.conditions.sort();
    Some(rule)
}
