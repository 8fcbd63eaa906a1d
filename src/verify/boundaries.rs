//! Finds arguments on each side of a rule.

use qharden_policy::syscalls::{Condition, Rule, Test};

const MOST_PER_ARGUMENT: usize = 256;

/// Values at and next to every boundary that these conditions draw for one argument.
fn candidates<'a>(conditions: impl Iterator<Item = &'a Condition>, index: u8) -> Vec<u64> {
    let mut single = vec![0, 1];
    for Condition { width, test, .. } in conditions.filter(|condition| condition.index == index) {
        let edges = match test {
            Test::Range { min, max } => vec![*min, *max, min.wrapping_sub(1), max.wrapping_add(1)],
            Test::OneOf { mask, values } | Test::NoneOf { mask, values } => {
                let lowest_bit = mask & mask.wrapping_neg();
                values
                    .iter()
                    .flat_map(|value| [*value, value ^ lowest_bit, value.wrapping_add(1)])
                    .chain([*mask])
                    .collect()
            }
        };
        single.extend(edges.into_iter().map(|edge| edge & width.mask()));
    }
    // Two masks on one argument are met only by a combination.
    let few = &single[..single.len().min(24)];
    let pairs: Vec<u64> = few.iter().flat_map(|a| few.iter().map(move |b| a | b)).collect();
    let mut seen = std::collections::HashSet::new();
    single.into_iter().chain(pairs).filter(|value| seen.insert(*value)).collect()
}

fn with(mut args: [u64; 6], index: u8, value: u64) -> [u64; 6] {
    args[usize::from(index)] = value;
    args
}

/// For each argument, values near its boundaries that meet `required`.
fn meeting(required: &[Condition]) -> [Vec<u64>; 6] {
    std::array::from_fn(|index| {
        let index = index as u8;
        let fits = |value: &u64| {
            required.iter().all(|test| test.index != index || test.holds(&with([0; 6], index, *value)))
        };
        candidates(required.iter(), index).into_iter().filter(fits).take(MOST_PER_ARGUMENT).collect()
    })
}

/// The first choice for every argument, and then each other choice for one argument at a time.
fn variations(choices: &[Vec<u64>; 6]) -> Vec<[u64; 6]> {
    if choices.iter().any(Vec::is_empty) {
        return Vec::new();
    }
    let first = choices.each_ref().map(|values| values[0]);
    let others = (0..6u8).flat_map(|index| {
        choices[usize::from(index)][1..].iter().map(move |value| with(first, index, *value))
    });
    [first].into_iter().chain(others).collect()
}

/// Calls inside `rule`, just outside each of its conditions, and with garbage above each argument's width.
pub(super) fn around(rule: &Rule) -> Vec<[u64; 6]> {
    let inside = variations(&meeting(&rule.conditions));
    let base = inside.first().copied().unwrap_or_default();
    let mut calls = vec![base];
    for Condition { index, width, .. } in &rule.conditions {
        let values = candidates(rule.conditions.iter(), *index).into_iter().take(MOST_PER_ARGUMENT);
        calls.extend(
            values.flat_map(|value| [value, value | !width.mask()]).map(|value| with(base, *index, value)),
        );
    }
    calls.sort_unstable();
    calls.dedup();
    calls
}

#[cfg(test)]
mod tests {
    use super::*;
    use qharden_policy::Policy;

    #[test]
    fn every_built_in_rule_is_tried_on_both_sides() {
        for name in qharden_policy::profile::builtin::names() {
            let policy = Policy::load(name).unwrap();
            for rule in policy.syscalls.rules.values().flatten().filter(|rule| !rule.conditions.is_empty()) {
                let calls = around(rule);
                assert!(calls.iter().any(|args| rule.matches(args)), "{rule:?}");
                for condition in &rule.conditions {
                    assert!(calls.iter().any(|args| !condition.holds(args)), "{condition:?}");
                }
            }
        }
    }
}
