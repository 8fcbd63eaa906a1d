//! The words that the table is written in. A mistake in it panics, and any test that loads a profile shows that.

use super::{Part, Surface};
use crate::profile::arguments::number;
use crate::signatures::{self, Argument};
use crate::syscalls::{Condition, Test};

#[derive(Clone, Copy)]
enum Kind {
    Is,
    IsNot,
    AnyBit,
    Beyond,
}

/// A test of one named argument. Each list holds constants or numbers, separated by spaces.
#[derive(Clone)]
pub(super) struct Spelled {
    argument: &'static str,
    kind: Kind,
    lists: Vec<&'static str>,
    mask: Option<&'static str>,
}

pub(super) fn is(argument: &'static str, values: &'static str) -> Spelled {
    Spelled { argument, kind: Kind::Is, lists: vec![values], mask: None }
}

pub(super) fn is_not(argument: &'static str, lists: &[&'static str]) -> Spelled {
    Spelled { argument, kind: Kind::IsNot, lists: lists.to_vec(), mask: None }
}

pub(super) fn any_bit(argument: &'static str, flags: &'static str) -> Spelled {
    Spelled { kind: Kind::AnyBit, ..is(argument, flags) }
}

/// It has a bit that is in none of these.
pub(super) fn beyond(argument: &'static str, lists: &[&'static str]) -> Spelled {
    Spelled { kind: Kind::Beyond, ..is_not(argument, lists) }
}

pub(super) fn masked(mask: &'static str, test: Spelled) -> Spelled {
    Spelled { mask: Some(mask), ..test }
}

impl Spelled {
    fn on(&self, arguments: &[Argument]) -> Condition {
        let argument = arguments.iter().find(|known| known.name == self.argument).expect("the call has it");
        let value = |word: &str| number(argument, &word.into()).expect("the constant is known");
        let mut values =
            Vec::from_iter(self.lists.iter().flat_map(|list| list.split_whitespace()).map(value));
        values.sort_unstable();
        let (whole, bits) = (argument.width.mask(), values.iter().fold(0, |all, bit| all | bit));
        let mask = self.mask.map_or(whole, value);
        let test = match self.kind {
            Kind::Is => Test::OneOf { mask, values },
            Kind::IsNot => Test::NoneOf { mask, values },
            Kind::AnyBit => Test::NoneOf { mask: bits, values: vec![0] },
            Kind::Beyond => Test::NoneOf { mask: whole & !bits, values: vec![0] },
        };
        Condition { index: argument.index, width: argument.width, test }
    }
}

fn parts<const N: usize>(syscalls: &'static str, tests: [Spelled; N]) -> impl Iterator<Item = Part> {
    syscalls.split_whitespace().map(move |syscall| {
        let arguments = if N == 0 { Vec::new() } else { signatures::arguments(syscall) };
        Part { syscall, conditions: tests.iter().map(|test| test.on(&arguments)).collect(), probe: None }
    })
}

pub(super) fn surface(name: &'static str, why: &'static str) -> Surface {
    Surface { name, why, bit: 0, errno: None, parts: Vec::new(), routine: Vec::new() }
}

impl Surface {
    pub(super) fn lacking(self, errno: i32) -> Self {
        Self { errno: Some(errno), ..self }
    }

    pub(super) fn part<const N: usize>(mut self, syscalls: &'static str, tests: [Spelled; N]) -> Self {
        self.parts.extend(parts(syscalls, tests));
        self
    }

    pub(super) fn routine<const N: usize>(mut self, syscalls: &'static str, tests: [Spelled; N]) -> Self {
        self.routine.extend(parts(syscalls, tests));
        self
    }

    pub(super) fn probed<const N: usize>(
        mut self,
        id: &str,
        syscall: &'static str,
        tests: [Spelled; N],
    ) -> Self {
        self.parts.extend(parts(syscall, tests).map(|part| Part { probe: Some(id.to_owned()), ..part }));
        self
    }

    /// Each with a probe of its own.
    pub(super) fn whole(self, syscalls: &'static str) -> Self {
        syscalls
            .split_whitespace()
            .fold(self, |surface, name| surface.probed(&format!("syscall.{name}"), name, []))
    }
}
