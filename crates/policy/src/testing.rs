//! What the property tests share.

use crate::signatures::Width;
use crate::syscalls::{Action, Condition, Refusal, Rule, Syscalls, Test};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run, so that a failure is never a matter of luck.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Few enough that rules and calls often meet, and on each side of every word boundary.
pub fn value() -> impl Strategy<Value = u64> {
    let half = || select(vec![0u64, 1, 2, 3, 0xffff, 0x1_0000, 0x7fff_ffff, 0x8000_0000, 0xffff_ffff]);
    prop_oneof![4 => half(), 4 => (half(), half()).prop_map(|(high, low)| high << 32 | low), 1 => any::<u64>()]
}

pub fn condition() -> impl Strategy<Value = Condition> {
    let width = select(vec![Width::Bits16, Width::Bits32, Width::Bits64]);
    let mask = prop_oneof![Just(u64::MAX), value()];
    let values = prop_oneof![30 => vec(value(), 1..4), 1 => vec(value(), 60..90)];
    (0u8..6, width, 0..3, mask, values).prop_map(|(index, width, kind, mask, values)| {
        let (mask, first) = (mask & width.mask(), values[0] & width.mask());
        let values = values.iter().map(|value| value & mask).collect();
        let test = match kind {
            0 if width != Width::Bits16 => Test::Range { min: first.min(mask), max: first.max(mask) },
            1 => Test::NoneOf { mask, values },
            _ => Test::OneOf { mask, values },
        };
        Condition { index, width, test }
    })
}

fn rule() -> impl Strategy<Value = Rule> {
    let action = select(vec![Action::Allow, Action::Allow, Action::Deny, Action::Kill, Action::Quiet]);
    (action, vec(condition(), 0..3), proptest::option::of(1..4))
        .prop_map(|(action, conditions, errno)| Rule { action, conditions, errno, ..Rule::default() })
}

pub fn policy() -> impl Strategy<Value = Syscalls> {
    let names: Vec<&str> = crate::tables::all_names().collect();
    let name = || prop_oneof![9 => select(names.clone()), 1 => select(vec!["clone3", "execve"])];
    let default = select(vec![Refusal::Errno, Refusal::Kill]);
    (default, 1..40, vec(name(), 0..200), vec((name(), vec(rule(), 1..6)), 0..8)).prop_map(
        |(default, errno, allowed, with_rules)| {
            let allowed = allowed.into_iter().map(|name| (name, vec![Rule::default()]));
            let mut policy = Syscalls {
                default,
                errno,
                rules: allowed.chain(with_rules).collect(),
                ..Syscalls::default()
            };
            policy.rules.values_mut().for_each(|rules| rules.sort_by_key(|rule| rule.action));
            policy
        },
    )
}
