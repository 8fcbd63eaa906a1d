//! Quantities as people write them ("1.5 GiB", "30s") and read them.

use crate::text::{quoted, suggest_or_list};

/// What a number measures. Times are kept in milliseconds, sizes in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Time,
    Size,
    Count,
}

type Scales = &'static [(&'static str, u64)];

const TIMES: Scales = &[("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
const TIME_ALIASES: Scales = &[("min", 60_000), ("sec", 1000), ("seconds", 1000)];
const SIZES: Scales = &[("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];
const SIZE_ALIASES: Scales = &[
    ("TB", 1_000_000_000_000),
    ("GB", 1_000_000_000),
    ("MB", 1_000_000),
    ("kB", 1000),
    ("T", 1 << 40),
    ("G", 1 << 30),
    ("M", 1 << 20),
    ("K", 1 << 10),
    ("", 1),
];

impl Unit {
    fn scales(self) -> (Scales, Scales) {
        match self {
            Unit::Time => (TIMES, TIME_ALIASES),
            Unit::Size => (SIZES, SIZE_ALIASES),
            Unit::Count => (&[("", 1)], &[]),
        }
    }

    pub fn example(self) -> &'static str {
        match self {
            Unit::Time => "a time such as \"30s\" or \"500ms\"",
            Unit::Size => "a size such as \"512MiB\" or \"1GiB\"",
            Unit::Count => "a whole number such as 32",
        }
    }

    pub fn parse(self, text: &str) -> Result<u64, String> {
        let text = text.trim();
        let unreadable = || format!("{} is not {}", quoted(text), self.example());
        let digits = |c: char| c.is_ascii_digit() || c == '.' || c == '_';
        let (number, unit) = text.split_at(text.find(|c| !digits(c)).unwrap_or(text.len()));
        let (number, unit) = (number.replace('_', ""), unit.trim());
        let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
        let well_formed = fraction.len() <= 12 && unit.chars().all(char::is_alphabetic);
        let mantissa = format!("{whole}{fraction}").parse::<u64>().ok();
        let mantissa = mantissa.filter(|_| well_formed).ok_or_else(unreadable)?;

        let (scales, aliases) = self.scales();
        let mut known = scales.iter().chain(aliases);
        let Some((_, scale)) = known.find(|(name, _)| name.eq_ignore_ascii_case(unit)) else {
            let names: Vec<&str> = scales.iter().map(|(name, _)| *name).collect();
            return Err(match self {
                Unit::Count => unreadable(),
                _ if unit.is_empty() => format!("{} needs a unit, as in \"{number}s\"", quoted(text)),
                _ => format!("unknown unit {}{}", quoted(unit), suggest_or_list(unit, &names)),
            });
        };
        let scaled = u128::from(mantissa) * u128::from(*scale);
        let divisor = 10u128.pow(fraction.len() as u32);
        if *scale == 1 && !scaled.is_multiple_of(divisor) {
            return Err(unreadable());
        }
        u64::try_from(scaled / divisor).map_err(|_| format!("{} is too large", quoted(text)))
    }

    /// The shortest spelling that parses back to exactly `value`.
    pub fn exact(self, value: u64) -> String {
        let scales = self.scales().0;
        let fits = |(_, scale): &&(&str, u64)| value >= *scale && value.is_multiple_of(*scale);
        let (name, scale) = scales.iter().find(fits).unwrap_or(&scales[scales.len() - 1]);
        format!("{}{name}", value / scale)
    }

    /// A rounded spelling for people.
    pub fn rounded(self, value: u64) -> String {
        let scales = self.scales().0;
        let readable = |(name, scale): &&(&str, u64)| value >= *scale && !["h", "m"].contains(name);
        match scales.iter().find(readable) {
            Some((name, scale)) if *scale > 1 => {
                let number = format!("{:.2}", value as f64 / *scale as f64);
                format!("{}{name}", number.trim_end_matches('0').trim_end_matches('.'))
            }
            _ => self.exact(value),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn reads_what_people_type() {
        for (unit, text, value) in [
            (Unit::Size, "512MiB", 512 << 20),
            (Unit::Size, " 1.5 gib ", 3 << 29),
            (Unit::Size, "10MB", 10_000_000),
            (Unit::Size, "64m", 64 << 20),
            (Unit::Size, "4096", 4096),
            (Unit::Time, "0.25 S", 250),
            (Unit::Time, "2min", 120_000),
            (Unit::Count, "1_000", 1000),
        ] {
            assert_eq!(unit.parse(text), Ok(value), "{text}");
        }
    }

    #[test]
    fn refuses_what_it_would_have_to_guess() {
        for (unit, text, cause) in [
            (Unit::Time, "10", "needs a unit"),
            (Unit::Time, "-1s", "is not a time"),
            (Unit::Time, "1m30s", "is not a time"),
            (Unit::Size, "1,5GiB", "is not a size"),
            (Unit::Size, "1.2.3M", "is not a size"),
            (Unit::Size, "5MiBs", "did you mean `MiB`"),
            (Unit::Size, "99999999999TiB", "too large"),
            (Unit::Count, "1.5", "whole number"),
            (Unit::Count, "", "whole number"),
        ] {
            let message = unit.parse(text).unwrap_err();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]
        #[test]
        fn exact_spelling_round_trips(value in 0u64..1 << 20, shift in 0u32..40) {
            for unit in [Unit::Time, Unit::Size, Unit::Count] {
                prop_assert_eq!(unit.parse(&unit.exact(value << shift)), Ok(value << shift));
            }
        }
    }
}
