//! From the `args` of a rule to conditions at each argument's true width.

use crate::constants;
use crate::signatures::{self, Argument, Width};
use crate::syscalls::{Condition, Test};
use crate::text::{quoted, suggest, suggest_or_list};
use toml::Value;

pub(super) const OPERATORS: [&str; 9] =
    ["equals", "not", "mask", "min", "max", "only", "all", "none", "width"];

/// The conditions that `key = test` puts on one argument of `syscall`.
pub fn conditions(syscall: &str, key: &str, test: &Value) -> Result<Vec<Condition>, String> {
    let shorthand;
    let operators = match test {
        Value::Table(operators) => operators,
        value => {
            shorthand = toml::Table::from_iter([("equals".to_owned(), value.clone())]);
            &shorthand
        }
    };
    if let Some(unknown) = operators.keys().find(|key| !OPERATORS.contains(&key.as_str())) {
        let hint = suggest_or_list(unknown, &OPERATORS);
        return Err(format!("unknown test {}{hint}", quoted(unknown)));
    }
    let argument = find_argument(syscall, key, operators.get("width"))?;
    let tests = tests(&argument, operators)?;
    let (index, width) = (argument.index, argument.width);
    Ok(tests.into_iter().map(|test| Condition { index, width, test }).collect())
}

fn find_argument(syscall: &str, key: &str, width: Option<&Value>) -> Result<Argument, String> {
    let known = signatures::arguments(syscall);
    let position = key.strip_prefix("arg").and_then(|digit| digit.parse::<u8>().ok());
    let position = position.filter(|index| *index < 6);
    let by_name = known.iter().find(|argument| argument.name.eq_ignore_ascii_case(key));
    let found = by_name.or_else(|| known.get(usize::from(position?)));
    let stated = match width.map(Value::as_integer) {
        None => None,
        Some(Some(32)) => Some(Width::Bits32),
        Some(Some(64)) => Some(Width::Bits64),
        Some(_) => return Err("`width` is 32 or 64".to_owned()),
    };
    match (found, position, stated) {
        (Some(argument), _, Some(stated)) if stated != argument.width => Err(format!(
            "the kernel reads {} bits of `{}`; remove `width`",
            argument.width.bits(),
            argument.name
        )),
        (Some(argument), ..) => Ok(*argument),
        (None, Some(index), Some(width)) => {
            Ok(Argument { index, name: "the argument", width, is_pointer: false, family: None })
        }
        (None, None, _) if !known.is_empty() => {
            let names: Vec<&str> = known.iter().map(|argument| argument.name).collect();
            Err(format!("{syscall} has no argument {}{}", quoted(key), suggest_or_list(key, &names)))
        }
        (None, ..) => Err(format!(
            "qharden does not know the argument {} of {syscall}; give its position and width, \
             as in `arg0 = {{ width = 32, equals = 1 }}`",
            quoted(key)
        )),
    }
}

fn tests(argument: &Argument, operators: &toml::Table) -> Result<Vec<Test>, String> {
    let everything = argument.width.mask();
    let list = |key: &str| operators.get(key).map(|value| values(argument, value)).transpose();
    let flags = |key: &str| list(key).map(|list| list.map(|bits| bits.iter().fold(0, |a, b| a | b)));
    let mask = flags("mask")?;
    let (equals, not) = (list("equals")?, list("not")?);
    if mask.is_some() && equals.is_none() && not.is_none() {
        return Err("`mask` needs `equals` or `not` beside it".to_owned());
    }
    let mask = mask.unwrap_or(everything);
    let mut compared = equals.iter().chain(&not).flatten();
    if let Some(value) = compared.clone().find(|value| *value & !mask != 0) {
        return Err(format!("{value:#x} has bits outside the mask {mask:#x}, so it never matches"));
    }
    if argument.is_pointer && compared.any(|value| *value != 0) {
        let name = argument.name;
        return Err(format!("`{name}` is a pointer, which a filter can compare only with 0"));
    }

    let masked = |mask: u64, value: u64| Test::OneOf { mask, values: vec![value] };
    let mut tests = Vec::new();
    tests.extend(equals.map(|values| Test::OneOf { mask, values }));
    tests.extend(not.map(|values| Test::NoneOf { mask, values }));
    tests.extend(flags("only")?.map(|bits| masked(everything & !bits, 0)));
    tests.extend(flags("all")?.map(|bits| masked(bits, bits)));
    tests.extend(flags("none")?.map(|bits| masked(bits, 0)));
    tests.extend(range(argument, operators)?);
    if tests.is_empty() {
        return Err(format!("this tests nothing; use one of: {}", OPERATORS[..8].join(", ")));
    }
    Ok(tests)
}

fn range(argument: &Argument, operators: &toml::Table) -> Result<Option<Test>, String> {
    let bound = |key: &str| match operators.get(key) {
        Some(Value::Integer(..0)) => Err(format!("ranges are unsigned, so `{key}` cannot be negative")),
        bound => bound.map(|value| number(argument, value)).transpose(),
    };
    let (min, max) = match (bound("min")?, bound("max")?) {
        (None, None) => return Ok(None),
        (min, max) => (min.unwrap_or(0), max.unwrap_or(argument.width.mask())),
    };
    if argument.width == Width::Bits16 {
        Err("a mode is a set of bits; use `only`, `none` or `mask` instead of a range".to_owned())
    } else if min > max {
        Err(format!("`min` ({min}) is above `max` ({max}), so nothing matches"))
    } else {
        Ok(Some(Test::Range { min, max }))
    }
}

fn values(argument: &Argument, value: &Value) -> Result<Vec<u64>, String> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    if items.is_empty() {
        return Err("an empty list is ambiguous; name at least one value".to_owned());
    }
    let mut values = items.iter().map(|item| number(argument, item)).collect::<Result<Vec<_>, _>>()?;
    values.sort_unstable();
    values.dedup();
    Ok(values)
}

/// An integer, a constant, or several joined by `|`.
pub fn number(argument: &Argument, value: &Value) -> Result<u64, String> {
    let fit = |number: i128| {
        let bits = argument.width.bits();
        if (-(1 << (bits - 1))..1 << bits).contains(&number) {
            Ok(number as u64 & argument.width.mask())
        } else {
            Err(format!("{number} does not fit: the kernel reads {bits} bits of `{}`", argument.name))
        }
    };
    match value {
        Value::Integer(number) => fit((*number).into()),
        Value::String(text) => {
            text.split('|').try_fold(0, |bits, word| Ok(bits | fit(word_value(argument, word.trim())?)?))
        }
        other => Err(format!("expected a number or a constant, found a {}", other.type_str())),
    }
}

fn word_value(argument: &Argument, word: &str) -> Result<i128, String> {
    let literal = match word.split_at_checked(2) {
        Some(("0x", digits)) => i128::from_str_radix(digits, 16),
        Some(("0o", digits)) => i128::from_str_radix(digits, 8),
        _ => word.parse(),
    };
    if let Some(value) = literal.ok().or(constants::value_of(word, argument.family).map(i128::from)) {
        return Ok(value);
    }
    let known = constants::of_family(argument.family).map(|(name, _)| name);
    let hint = suggest(word, known, "write its number instead");
    Err(match constants::value_of(word, None) {
        Some(_) => format!("{} is not a value for `{}`{hint}", quoted(word), argument.name),
        None => format!("unknown constant {}{hint}", quoted(word)),
    })
}
