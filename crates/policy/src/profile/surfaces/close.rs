//! Turns `version` and `[kernel]` into ordinary rules, so that the filter, `diff` and the exports need not know of them.

use super::{Part, SURFACES, Surface};
use crate::profile::rules::canonicalize;
use crate::syscalls::{Action, Kernel, Refusal, Rule, Syscalls, Test};

pub(in crate::profile) fn apply(policy: &mut Syscalls, kernel: Kernel) {
    policy.kernel = kernel;
    if kernel == Kernel::default() {
        return;
    }
    let mut added = Vec::new();
    for surface in SURFACES.iter() {
        if surface.is_named_by(policy) {
            added.extend(opening(policy, surface));
        } else if kernel.closes_the_rest {
            added.extend(closing(policy, surface, &surface.parts));
        }
    }
    add(policy, added);
}

/// For a trace: refuses only what libraries try and do without, so that a profile is not learned to need it.
pub fn routine_only(policy: &mut Syscalls) {
    let unnamed = SURFACES.iter().filter(|surface| !surface.is_named_by(policy));
    // Where all of a call is routine, some of it is still ordinary.
    let is_whole = |surface: &Surface, tried: &Part| {
        !tried.conditions.is_empty()
            || surface.parts.iter().any(|part| part.syscall == tried.syscall && part.conditions.is_empty())
    };
    let unnamed = unnamed.filter(|surface| surface.routine.iter().all(|tried| is_whole(surface, tried)));
    let added = unnamed.flat_map(|surface| closing(policy, surface, &surface.routine)).collect();
    add(policy, added);
}

fn rule(part: &Part, action: Action, errno: Option<i32>) -> (&'static str, Rule) {
    let conditions = part.conditions.clone();
    (part.syscall, Rule { action, conditions, errno, is_of_surface: true, ..Rule::default() })
}

fn allowing<'a>(policy: &'a Syscalls, part: &Part) -> impl Iterator<Item = &'a Rule> + use<'a> {
    policy.rules_of(part.syscall).iter().filter(|rule| rule.action == Action::Allow)
}

fn is_reached(policy: &Syscalls, part: &Part) -> bool {
    allowing(policy, part).any(|rule| !rule.is_apart_from(&part.conditions))
}

/// Where `[syscalls]` allows some of a surface, naming it lets that stand and adds nothing.
fn opening(policy: &Syscalls, surface: &Surface) -> Vec<(&'static str, Rule)> {
    // A refusal of a whole syscall has removed the rules that allowed it, and must not open the rest by that.
    let refuses_all = |rule: &Rule| rule.action < Action::Allow && rule.conditions.is_empty();
    let is_chosen_from = surface
        .parts
        .iter()
        .any(|part| is_reached(policy, part) || policy.rules_of(part.syscall).iter().any(refuses_all));
    surface.parts.iter().filter(|_| !is_chosen_from).map(|part| rule(part, Action::Allow, None)).collect()
}

/// A rule that would change no answer is left out, since every start pays for each.
fn closing(policy: &Syscalls, surface: &Surface, parts: &[Part]) -> Vec<(&'static str, Rule)> {
    let errno = surface.errno.filter(|_| policy.default == Refusal::Errno);
    let is_in_use = |part: &Part| part.conditions.is_empty() || allowing(policy, part).next().is_some();
    let matters = |part: &&Part| is_reached(policy, part) || (errno.is_some() && is_in_use(part));
    let refusals = parts.iter().filter(matters).map(|part| rule(part, Action::Deny, errno));
    refusals.chain(surface.routine.iter().map(|part| rule(part, Action::Quiet, surface.errno))).collect()
}

fn add(policy: &mut Syscalls, added: Vec<(&'static str, Rule)>) {
    // In reverse, the rest of a multiplexer comes before the surfaces that it makes room for.
    for (syscall, rule) in added.into_iter().rev() {
        let rules = policy.rules.entry(syscall).or_insert_with(|| Vec::with_capacity(1));
        if !rules.iter_mut().any(|known| absorb(known, &rule)) {
            rules.push(rule);
        }
    }
    policy.rules.values_mut().for_each(canonicalize);
}

/// "None of A and B" and "one of B" are together "none of A", which is half the filter.
fn absorb(rest: &mut Rule, named: &Rule) -> bool {
    let is_alike = rest.is_of_surface && (rest.action, rest.errno) == (named.action, named.errno);
    let (Some((ours, before)), Some((theirs, same))) =
        (rest.conditions.split_last_mut(), named.conditions.split_last())
    else {
        return false;
    };
    match (&mut ours.test, &theirs.test) {
        (Test::NoneOf { mask, values }, Test::OneOf { mask: same_mask, values: taken })
            if is_alike && before == same && (ours.index, *mask) == (theirs.index, *same_mask) =>
        {
            values.retain(|value| !taken.contains(value));
            true
        }
        _ => false,
    }
}
