//! Says how far a set of calls reaches beyond its witness, so that one example is not read as the whole.

use super::calls::{Witness, reachable};
use super::sets::Set;
use crate::{constants, signatures};

/// More values of one argument than this are "many".
const MOST_LISTED: usize = 24;

/// The witness of `calls`, and the other values that each argument has among them.
pub(super) fn describe(call: &Witness, calls: Set) -> String {
    let calls = reachable(call.syscall, calls);
    let others = Vec::from_iter((0..6).filter_map(|index| other_values(call, calls, index)));
    match others.is_empty() {
        true => call.text.clone(),
        false => format!("{} and more such calls ({})", call.text, others.join("; ")),
    }
}

fn other_values(call: &Witness, calls: Set, index: u8) -> Option<String> {
    let at = usize::from(index);
    // The witness shows it as `…`, which already says any value.
    if !call.matters[at] {
        return None;
    }
    let only = |own: u64, others: u64| std::array::from_fn(|other| if other == at { own } else { others });
    let values = calls.whatever(only(0, u64::MAX));
    let arguments = signatures::arguments(call.syscall);
    let argument = arguments.get(at);
    let name = argument.map_or(format!("argument {index}"), |argument| argument.name.to_owned());
    if values.is_full() {
        return Some(format!("any {name}"));
    }
    // Bits that the kernel does not read, or that no rule compares, make no further value.
    let upper = u64::MAX << 32;
    let compared = if values.whatever(only(upper, 0)) == values { !upper } else { u64::MAX };
    let mask = argument.map_or(compared, |argument| argument.width.mask());
    let (mut rest, mut listed) = (values - values.where_equal(index, mask, call.args[at] & mask), Vec::new());
    while let Some(cube) = rest.cubes().next() {
        if listed.len() == MOST_LISTED {
            return Some(format!("many values of {name}"));
        }
        // Which level a socket option goes with is lost here, so it has no name.
        let family =
            argument.and_then(|argument| argument.family).filter(|family| *family != "socket_option");
        listed.push(constants::spell(cube.values[at], family));
        rest = rest - rest.where_equal(index, mask, cube.values[at]);
    }
    (!listed.is_empty()).then(|| format!("{name}: {}", listed.join(", ")))
}
