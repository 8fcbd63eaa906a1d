//! From the `[syscalls]` tables of a chain of profiles to one canonical set of rules.

use super::source::Source;
use super::{arguments, builtin, file};
use crate::error::Result;
use crate::syscalls::{Action, Rule, Syscalls};
use crate::tables::{self, errno_name, known_errnos};
use crate::text::{quoted, suggest, suggest_or_list};
use std::collections::BTreeMap;
use std::sync::LazyLock;
use toml::{Spanned, Value};

type NamedRule = (&'static str, Rule);

pub struct Group {
    pub reason: String,
    pub rules: Vec<NamedRule>,
}

pub static GROUPS: LazyLock<BTreeMap<String, Group>> =
    LazyLock::new(|| load_groups().expect("the built-in groups are valid"));

fn load_groups() -> Result<BTreeMap<String, Group>> {
    let source = Source::embedded("groups", builtin::GROUPS);
    let mut groups = BTreeMap::new();
    for (name, group) in source.parse::<BTreeMap<String, file::Group>>()? {
        let mut rules = Vec::new();
        for word in group.syscalls.split_whitespace() {
            rules.push((syscall_name(word).map_err(crate::error::Error::input)?, Rule::default()));
        }
        for rule in &group.rule {
            rules.push(resolve_rule(&source, rule)?);
        }
        groups.insert(format!("@{name}"), Group { reason: group.reason, rules });
    }
    Ok(groups)
}

/// Collects rules from the root of an `extends` chain down to its leaf.
#[derive(Default)]
pub(super) struct RuleSet {
    policy: Syscalls,
    /// What `allow` lists grant. Kept apart, because a rule for the same syscall narrows it.
    listed: BTreeMap<&'static str, Vec<Rule>>,
}

/// How a rule joins those before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Joining {
    /// An entry of an `allow` list.
    Listed,
    /// It drops what the lists have allowed so far.
    Narrowing,
    Adding,
}

/// Every rule that a table stands for, in the order in which they count, and the entry that it comes from.
pub(super) fn each_rule(
    source: &Source,
    table: &file::Syscalls,
    mut visit: impl FnMut(&file::Text, NamedRule, Joining),
) -> Result<()> {
    let lists = [(&table.allow, Action::Allow), (&table.deny, Action::Deny), (&table.quiet, Action::Quiet)];
    for (entries, action) in lists {
        let joining = if action == Action::Allow { Joining::Listed } else { Joining::Adding };
        for entry in entries {
            for (name, rule) in expand(entry.get_ref()).map_err(|cause| source.error(entry, cause))? {
                visit(entry, (name, Rule { action, ..rule }), joining);
            }
        }
    }
    for written in &table.rule {
        let narrows = written.action == Action::Allow && !written.widen;
        visit(
            &written.name,
            resolve_rule(source, written)?,
            if narrows { Joining::Narrowing } else { Joining::Adding },
        );
    }
    Ok(())
}

impl RuleSet {
    pub(super) fn add(&mut self, source: &Source, table: &file::Syscalls) -> Result<()> {
        self.policy.default = table.default.unwrap_or(self.policy.default);
        if let Some(errno) = &table.errno {
            self.policy.errno = resolve_errno(source, errno)?;
        }
        each_rule(source, table, |_, rule, joining| self.join(rule, joining))
    }

    pub(super) fn join(&mut self, (name, rule): NamedRule, joining: Joining) {
        if joining == Joining::Narrowing {
            self.listed.remove(name);
        }
        let into = if joining == Joining::Listed { &mut self.listed } else { &mut self.policy.rules };
        // Most syscalls have one rule, and spare room here is paid for in page faults at every start.
        into.entry(name).or_insert_with(|| Vec::with_capacity(1)).push(rule);
    }

    pub(super) fn finish(mut self) -> Syscalls {
        for (name, rules) in self.policy.rules {
            self.listed.entry(name).or_default().extend(rules);
        }
        self.policy.rules = self.listed;
        self.policy.rules.values_mut().for_each(canonicalize);
        self.policy
    }
}

/// Orders rules so that equal meanings give equal lists, and drops those that cannot matter.
pub fn canonicalize(rules: &mut Vec<Rule>) {
    // Where two rules overlap, one that names an errno or arguments is the more specific.
    // An author's rule comes before a surface's.
    let rank =
        |rule: &Rule| (rule.action, rule.is_of_surface, rule.errno.is_none(), rule.conditions.is_empty());
    rules.sort_by(|a, b| (rank(a), &a.conditions, a.errno).cmp(&(rank(b), &b.conditions, b.errno)));
    rules.dedup_by(|a, b| (a.action, &a.conditions, a.errno) == (b.action, &b.conditions, b.errno));
    if rules.iter().any(|rule| rule.action < Action::Allow && rule.conditions.is_empty()) {
        rules.retain(|rule| rule.action != Action::Allow);
    } else if rules.iter().any(|rule| rule.is_plain(Action::Allow)) {
        rules.retain(|rule| rule.action != Action::Allow || rule.conditions.is_empty());
    }
}

/// The rules that a list entry, a syscall or an `@group`, stands for.
fn expand(entry: &str) -> Result<Vec<NamedRule>, String> {
    if !entry.starts_with('@') {
        return Ok(vec![(syscall_name(entry)?, Rule::default())]);
    }
    let group = GROUPS.get(&entry.to_ascii_lowercase()).ok_or_else(|| {
        let known: Vec<&str> = GROUPS.keys().map(String::as_str).collect();
        format!("unknown group {}{}", quoted(entry), suggest_or_list(entry, &known))
    })?;
    Ok(group.rules.clone())
}

pub fn syscall_name(name: &str) -> Result<&'static str, String> {
    tables::known_name(name).ok_or_else(|| {
        let hint = suggest(name, tables::all_names(), "names are the kernel's, as in syscalls(2)");
        format!("unknown syscall {}{hint}", quoted(name))
    })
}

fn resolve_rule(source: &Source, written: &file::Rule) -> Result<NamedRule> {
    let at_name = |cause: &str| source.error(&written.name, cause);
    if written.name.get_ref().starts_with('@') {
        return Err(at_name("a rule names one syscall; groups go in `allow`, `deny` or `quiet`"));
    }
    let name = syscall_name(written.name.get_ref()).map_err(|cause| at_name(&cause))?;
    let mut rule = Rule { action: written.action, reason: written.reason.clone(), ..Rule::default() };
    if let Some(errno) = &written.errno {
        if !matches!(rule.action, Action::Deny | Action::Quiet) {
            return Err(source.error(errno, "`errno` needs action = \"deny\" or \"quiet\""));
        }
        rule.errno = Some(resolve_errno(source, errno)?);
    }
    if written.widen && rule.action != Action::Allow {
        return Err(at_name("`widen` belongs only in a rule that allows"));
    }
    for (key, test) in &written.args {
        let conditions = arguments::conditions(name, key.get_ref(), test.get_ref());
        rule.conditions.extend(conditions.map_err(|cause| source.error(test, cause))?);
        rule.written.insert(key.get_ref().clone(), test.get_ref().clone());
    }
    rule.conditions.sort();
    Ok((name, rule))
}

fn resolve_errno(source: &Source, written: &Spanned<Value>) -> Result<i32> {
    let known = known_errnos;
    let found = match written.get_ref() {
        Value::Integer(number) => known().find(|code| i64::from(*code) == *number),
        Value::String(name) if name.eq_ignore_ascii_case("ENOTSUP") => Some(libc::ENOTSUP),
        // Spelling out every errno is a noticeable part of a start, so the usual ones come first.
        Value::String(name) => [libc::ENOSYS, libc::EOPNOTSUPP, libc::EINVAL, libc::EAFNOSUPPORT]
            .into_iter()
            .chain(known())
            .find(|code| errno_name(*code).eq_ignore_ascii_case(name)),
        _ => None,
    };
    found.ok_or_else(|| {
        let typed = written.get_ref().to_string().replace('"', "");
        let names: Vec<String> = known().map(errno_name).collect();
        let hint = suggest(&typed, names.iter().map(String::as_str), "use a name such as \"EPERM\"");
        source.error(written, format!("unknown errno {}{hint}", quoted(&typed)))
    })
}
