//! A set of arguments as masked comparisons that do not overlap, which every format can hold.

use qharden_policy::error::Error;
use qharden_policy::semantics::sets::{Cube, Set, Sets};
use qharden_policy::syscalls::{Rule, Test};

/// A filter has room for about as many.
const MOST_TERMS: usize = 600;

/// The values that `rules` name come first and whole, so that a reader recognises them. `None` if there are too many.
pub(super) fn of<'a>(sets: &'a Sets, mut calls: Set<'a>, rules: &[Rule]) -> Option<Vec<Cube>> {
    let mut terms = Vec::new();
    for cube in rules.iter().flat_map(named).take(MOST_TERMS) {
        let part = sets.of_cube(&cube);
        if !part.is_empty() && (part - calls).is_empty() {
            terms.push(cube);
            calls = calls - part;
        }
    }
    terms.extend(calls.cubes().take(MOST_TERMS + 1));
    (terms.len() <= MOST_TERMS).then_some(terms)
}

pub(super) fn too_many(syscall: &str) -> Error {
    Error::input(format!(
        "the rules for {syscall} take more than {MOST_TERMS} comparisons in this format; simplify them, or export `bpf`"
    ))
}

fn named(rule: &Rule) -> Vec<Cube> {
    rule.conditions.iter().fold(vec![Cube::default()], |cubes, condition| {
        let (Test::OneOf { mask, values }, index) = (&condition.test, usize::from(condition.index)) else {
            return Vec::new();
        };
        let with = |mut cube: Cube, value: &u64| {
            cube.masks[index] |= mask & condition.width.mask();
            cube.values[index] |= value;
            cube
        };
        cubes.iter().flat_map(|cube| values.iter().map(|value| with(*cube, value))).take(MOST_TERMS).collect()
    })
}
