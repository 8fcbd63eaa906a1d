//! How two sets of syscall rules differ, exactly.

use super::breadth;
use super::calls::{Answer, Answers, Rules, Witness, plainly, reachable, within, witness};
use super::sets::{Set, Sets};
use crate::error::{Error, Result};
use crate::profile::surfaces::SURFACES;
use crate::syscalls::Syscalls;
use crate::tables::Arch;
use crate::text::{quoted, some_of};
use std::collections::BTreeMap;

/// Something that one side allows and the other does not.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Gain {
    pub area: &'static str,
    /// Completes "It allows".
    pub what: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<Witness>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub danger: Option<&'static str>,
    /// The kernel surfaces that the gained calls reach.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub surfaces: Vec<&'static str>,
    #[serde(skip)]
    pub origin: Option<Origin>,
}

/// What in a profile a gain comes from, unless it is a call.
#[derive(Clone, Debug)]
pub enum Origin {
    /// Such as `limits.memory`. An entry of a list follows its key in the same way.
    Key(String),
    Path(std::path::PathBuf),
}

impl Gain {
    pub fn new(area: &'static str, what: String) -> Self {
        Self { area, what, call: None, danger: None, surfaces: Vec::new(), origin: None }
    }

    pub fn by(self, key: impl Into<String>) -> Self {
        Self { origin: Some(Origin::Key(key.into())), ..self }
    }

    fn of_calls(sets: &Sets, what: String, call: Witness, calls: Set) -> Self {
        let reached =
            SURFACES.iter().filter(|surface| !(within(sets, surface, call.syscall) & calls).is_empty());
        let surfaces = reached.map(|surface| surface.name).collect();
        Self { danger: call.danger, call: Some(call), surfaces, ..Self::new("syscalls", what) }
    }

    /// `what`, with the names of its surfaces.
    pub fn in_full(&self) -> String {
        match &self.surfaces[..] {
            [] => self.what.clone(),
            names => format!("{} [kernel: {}]", self.what, names.join(", ")),
        }
    }
}

#[derive(Debug, Default)]
pub struct Difference {
    /// What only the new side allows.
    pub looser: Vec<Gain>,
    /// What only the old side allows.
    pub tighter: Vec<Gain>,
    /// Changes that allow neither more nor less. Each completes "It".
    pub other: Vec<String>,
}

pub fn syscalls(old: &dyn Rules, new: &dyn Rules) -> Result<Difference> {
    Sets::with(|sets| {
        let mut difference = Difference::default();
        let mut answered_otherwise: BTreeMap<(Answer, Answer), Vec<&str>> = BTreeMap::new();
        for (_, syscall) in Arch::NATIVE.syscalls() {
            let (before, after) = (old.answers(sets, syscall), new.answers(sets, syscall));
            if before.parts == after.parts {
                continue;
            }
            difference.looser.extend(gain(sets, syscall, &before, &after));
            difference.tighter.extend(gain(sets, syscall, &after, &before));
            let now = refusals(syscall, &after);
            for (was, calls) in refusals(syscall, &before) {
                for (is, _) in now.iter().filter(|(is, same)| *is != was && !(calls & *same).is_empty()) {
                    answered_otherwise.entry((was, *is)).or_default().push(syscall);
                }
            }
        }
        difference.looser.extend(beyond_the_table(sets, old, new));
        difference.tighter.extend(beyond_the_table(sets, new, old));
        difference.other.extend(
            answered_otherwise.iter().map(|((was, is), names)| {
                format!("refuses with {is} in place of {was}: {}", some_of(names, 6))
            }),
        );
        difference
    })
}

fn beyond_the_table(sets: &Sets, old: &dyn Rules, new: &dyn Rules) -> Vec<Gain> {
    let is_gained = |name: &&str| {
        let (before, after) = (old.answers(sets, name), new.answers(sets, name));
        let gained = (after.with(Answer::Allow) - before.with(Answer::Allow))
            | (after.perhaps_allowed() - before.perhaps_allowed());
        !gained.is_empty()
    };
    let names =
        Vec::from_iter((&old.alien_names() | &new.alien_names()).into_iter().filter(is_gained).map(quoted));
    let names =
        (!names.is_empty()).then(|| format!("calls that this architecture lacks: {}", some_of(&names, 6)));
    (&new.unnamed() - &old.unnamed())
        .into_iter()
        .chain(names)
        .map(|what| Gain::new("syscalls", what))
        .collect()
}

/// What only `new` would allow with other capabilities or a newer kernel, for each syscall that gains nothing here.
pub fn elsewhere(old: &dyn Rules, new: &dyn Rules) -> Result<Vec<Gain>> {
    const MOST_SUPPOSITIONS: usize = 8;
    Sets::with(|sets| {
        let mut gains = Vec::new();
        for (_, syscall) in Arch::NATIVE.syscalls() {
            let facts = Vec::from_iter(&old.suppositions(syscall) | &new.suppositions(syscall));
            if facts.len() > MOST_SUPPOSITIONS {
                let cause = format!(
                    "the rules for {syscall} depend on more than {MOST_SUPPOSITIONS} capabilities and kernels"
                );
                return Err(Error::input(cause));
            }
            let case = |bits: usize| {
                Vec::from_iter((0..facts.len()).filter(|at| bits >> at & 1 == 1).map(|at| facts[at]))
            };
            let gain_in = |case: Vec<&'_ str>| {
                let found = gain(
                    sets,
                    syscall,
                    &old.supposing(sets, syscall, &case),
                    &new.supposing(sets, syscall, &case),
                )?;
                let named = Vec::from_iter(case.iter().map(quoted)).join(" and ");
                Some(
                    (!case.is_empty())
                        .then(|| Gain { what: format!("{} with {named}", found.what), ..found }),
                )
            };
            if !facts.is_empty() {
                gains.extend((0..1 << facts.len()).map(case).find_map(gain_in).flatten());
            }
        }
        Ok(gains)
    })?
}

fn refusals<'a>(syscall: &str, answers: &Answers<'a>) -> Vec<(Answer, Set<'a>)> {
    let refusing = answers.parts.iter().filter(|(answer, _)| **answer < Answer::Open);
    refusing.map(|(answer, calls)| (*answer, plainly(syscall, *calls))).collect()
}

/// Registers that get through `after`, for a call that no registers get through `before`.
fn gain<'a>(
    sets: &'a Sets,
    syscall: &'static str,
    before: &Answers<'a>,
    after: &Answers<'a>,
) -> Option<Gain> {
    let surely = after.with(Answer::Allow) - reachable(syscall, before.with(Answer::Allow));
    let perhaps = after.with(Answer::Open) - reachable(syscall, before.perhaps_allowed());
    let (calls, doubt) =
        if surely.is_empty() { (perhaps, ", if its runtime chooses to") } else { (surely, "") };
    let call = witness(sets, syscall, calls)?;
    let what = match after.with(Answer::Allow).is_full() && call.matters.contains(&true) {
        true => format!("{syscall}(…) with any arguments, such as {}", call.text),
        false => breadth::describe(&call, calls) + doubt,
    };
    Some(Gain::of_calls(sets, what, call, calls))
}

/// For each syscall, the calls that `new` refuses without a report and whose refusal `old` reports.
pub fn silenced(old: &Syscalls, new: &Syscalls) -> Result<Vec<Gain>> {
    Sets::with(|sets| {
        let of_syscall = |(_, syscall)| {
            let (before, after) = (old.answers(sets, syscall), new.answers(sets, syscall));
            let calls = after.quiet - before.quiet - before.with(Answer::Allow);
            let call = witness(sets, syscall, calls)?;
            let what = match after.quiet.is_full() {
                true => format!("{syscall}(…)"),
                false => breadth::describe(&call, calls),
            };
            Some(Gain::of_calls(sets, what, call, calls))
        };
        Arch::NATIVE.syscalls().filter_map(of_syscall).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signatures::Width;
    use crate::syscalls::{Action, Call, Condition, Rule, Test, Verdict};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    const NAMES: [&str; 2] = ["socket", "kill"];

    /// Tests read the low three bits, or the whole argument against a small number. So these values stand for all.
    fn all_arguments() -> impl Iterator<Item = [u64; 6]> {
        (0..16).flat_map(|first| (0..16).map(move |second| [first, second, 0, 0, 0, 0]))
    }

    fn small_policy() -> impl Strategy<Value = Syscalls> {
        let mask = prop_oneof![Just(0xffff_ffff), 0..8u64];
        let condition =
            (0..2u8, 0..3, mask, vec(0..8u64, 1..3)).prop_map(|(index, kind, mask, mut values)| {
                let (min, max) = (values[0], values.get(1).map_or(0xffff_ffff, |max| values[0].max(*max)));
                values.iter_mut().for_each(|value| *value &= mask);
                let test = match kind {
                    0 => Test::Range { min, max },
                    1 => Test::NoneOf { mask, values },
                    _ => Test::OneOf { mask, values },
                };
                Condition { index, width: Width::Bits32, test }
            });
        let action = select(vec![
            Action::Allow,
            Action::Allow,
            Action::Allow,
            Action::Deny,
            Action::Kill,
            Action::Quiet,
        ]);
        let rule = (action, vec(condition, 0..3)).prop_map(|(action, conditions)| Rule {
            action,
            conditions,
            ..Rule::default()
        });
        vec(vec(rule, 0..4), 2).prop_map(|mut lists| {
            lists.iter_mut().for_each(crate::profile::rules::canonicalize);
            Syscalls { rules: NAMES.into_iter().zip(lists).collect(), ..Syscalls::default() }
        })
    }

    fn allows(policy: &Syscalls, syscall: &str, args: [u64; 6]) -> bool {
        policy.decide(Arch::NATIVE, &Call::native(syscall, args).unwrap()) == Verdict::Allow
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(400))]
        #[test]
        fn the_difference_is_that_of_brute_force_and_every_witness_is_real(old in small_policy(), new in small_policy()) {
            let difference = syscalls(&old, &new).unwrap();
            for (gains, one, other) in [(difference.looser, &new, &old), (difference.tighter, &old, &new)] {
                let is_gained = |syscall, args| allows(one, syscall, args) && !allows(other, syscall, args);
                let expected = NAMES.into_iter().filter(|name| all_arguments().any(|args| is_gained(*name, args)));
                let calls = Vec::from_iter(gains.into_iter().map(|gain| gain.call.unwrap()));
                prop_assert_eq!(Vec::from_iter(calls.iter().map(|call| call.syscall)).len(), expected.clone().count());
                for call in calls {
                    prop_assert!(is_gained(call.syscall, call.args), "{:?}", call);
                    prop_assert!(expected.clone().any(|name| name == call.syscall));
                }
            }
        }

        #[test]
        fn the_silenced_refusals_are_those_of_brute_force(old in small_policy(), new in small_policy()) {
            let is_silenced = |syscall, args| {
                let [before, after] = [&old, &new].map(|one| one.decide(Arch::NATIVE, &Call::native(syscall, args).unwrap()));
                matches!((before, after), (Verdict::Refuse(_) | Verdict::Kill, Verdict::Quiet(_)))
            };
            let calls = Vec::from_iter(silenced(&old, &new).unwrap().into_iter().map(|gain| gain.call.unwrap()));
            let expected = NAMES.into_iter().filter(|name| all_arguments().any(|args| is_silenced(*name, args)));
            prop_assert_eq!(calls.len(), expected.count());
            prop_assert!(calls.iter().all(|call| is_silenced(call.syscall, call.args)), "{:?}", calls);
        }

        #[test]
        fn the_sets_answer_as_the_evaluator_does(policy in crate::testing::policy(), args in proptest::array::uniform6(crate::testing::value())) {
            let agrees = Sets::with(|sets| {
                let point = sets.of_cube(&crate::semantics::sets::Cube { masks: [u64::MAX; 6], values: args });
                let with_arguments = policy.rules.iter().filter(|(_, rules)| rules.len() > 1 || !rules[0].conditions.is_empty());
                with_arguments.filter_map(|(name, _)| Some((*name, Call::native(name, args)?))).all(|(name, call)| {
                    !(policy.answers(sets, name).with(policy.decide(Arch::NATIVE, &call).into()) & point).is_empty()
                })
            });
            prop_assume!(agrees.is_ok());
            prop_assert!(agrees.unwrap());
        }
    }
}
