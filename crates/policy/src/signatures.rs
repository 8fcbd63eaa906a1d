//! The names and true widths of syscall arguments.

use serde::{Deserialize, Serialize};
use std::sync::LazyLock;

/// How many bits of an argument the kernel reads. The rest of the register can hold anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Width {
    Bits16,
    Bits32,
    Bits64,
}

impl Width {
    pub fn bits(self) -> u32 {
        match self {
            Width::Bits16 => 16,
            Width::Bits32 => 32,
            Width::Bits64 => 64,
        }
    }

    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Argument {
    pub index: u8,
    pub name: &'static str,
    pub width: Width,
    pub is_pointer: bool,
    /// The family of constants that belongs in this argument.
    pub family: Option<&'static str>,
}

static LINES: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let lines = include_str!("signatures.txt").lines();
    lines.filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(' ')).collect()
});

/// The arguments of `syscall`, in order. Empty for a call that the table does not describe.
pub fn arguments(syscall: &str) -> Vec<Argument> {
    let Ok(line) = LINES.binary_search_by_key(&syscall, |(name, _)| name) else {
        return Vec::new();
    };
    let parse = |(index, word): (u8, &'static str)| {
        let mut parts = word.trim_start_matches('*').split(':');
        Argument {
            index,
            name: parts.next().unwrap_or(word),
            width: match parts.next() {
                Some("16") => Width::Bits16,
                Some("32") => Width::Bits32,
                _ => Width::Bits64,
            },
            is_pointer: word.starts_with('*'),
            family: parts.next(),
        }
    };
    (0..).zip(LINES[line].1.split(' ')).map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{constants, tables};

    #[test]
    fn the_table_is_sorted_and_names_real_syscalls_and_families() {
        assert!(LINES.is_sorted_by(|a, b| a.0 < b.0));
        for (name, _) in LINES.iter() {
            assert_eq!(tables::known_name(name), Some(*name));
            let arguments = arguments(name);
            assert!((1..=6).contains(&arguments.len()), "{name}");
            for family in arguments.iter().filter_map(|argument| argument.family) {
                assert!(constants::of_family(Some(family)).count() > 0, "{family}");
            }
        }
    }
}
