//! `qharden profile list`.

use qharden_policy::Policy;
use qharden_policy::profile::{self, builtin, rules::GROUPS};
use qharden_policy::text::printable;

pub(super) fn profiles() -> String {
    let users = profile::user_profiles();
    let line = |name: &str, description: &str| {
        printable(&format!("{name:<15} {description}").replace('\n', " ")) + "\n"
    };
    let described = |name: &str| match Policy::load(name) {
        Ok(policy) => line(name, &policy.description.unwrap_or_default()),
        Err(error) => line(name, &format!("(broken: {error})")),
    };
    let users =
        users.iter().map(|name| match builtin::names().any(|known| known.eq_ignore_ascii_case(name)) {
            true => line(name, "(yours, hidden by the built-in one; rename it)"),
            false => described(name),
        });
    builtin::names().map(described).chain(users).collect()
}

pub(super) fn groups() -> String {
    let describe = |(name, group): (&String, &profile::rules::Group)| {
        let marked = |(call, rule): &(&str, qharden_policy::syscalls::Rule)| {
            format!("{call}{}", if rule.conditions.is_empty() { "" } else { "(some arguments)" })
        };
        format!(
            "{name}: {}\n    {}\n",
            group.reason,
            group.rules.iter().map(marked).collect::<Vec<_>>().join(" ")
        )
    };
    GROUPS.iter().map(describe).collect()
}
