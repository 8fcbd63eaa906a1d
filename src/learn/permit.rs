//! From a call that was seen to the entry of a profile that allows it and its kind.

use qharden_policy::constants::spell;
use qharden_policy::profile::show::inline;
use qharden_policy::signatures;
use qharden_policy::syscalls::{Action, Syscalls};
use qharden_policy::tables::errno_name;
use qharden_runtime::trace::shape::{Fate, Shape};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Permit {
    pub(super) syscall: &'static str,
    /// As an inline TOML table. Empty for any arguments.
    pub(super) args: String,
    /// Set if the call is not allowed, only refused without a report.
    pub(super) quiet_errno: Option<String>,
}

impl Permit {
    /// `None` for a call that the envelope refused.
    pub(super) fn of(shape: &Shape, envelope: &Syscalls) -> Option<Self> {
        let rules = envelope.rules_of(shape.syscall).iter();
        let mut of_surfaces = rules.filter(|rule| rule.is_of_surface && rule.action == Action::Quiet);
        let is_routine = of_surfaces.any(|rule| rule.matches(&shape.args));
        let (args, quiet_errno) = match shape.fate {
            Fate::Refused => return None,
            // Every profile answers it so.
            Fate::Quiet(_) if shape.syscall == "clone3" => return None,
            Fate::Quiet(_) if is_routine => return None,
            Fate::Quiet(errno) => (as_in(envelope, Action::Quiet, shape), Some(errno_name(errno))),
            Fate::Allowed => (by_value(shape).unwrap_or_else(|| as_in(envelope, Action::Allow, shape)), None),
        };
        Some(Self { syscall: shape.syscall, args, quiet_errno })
    }
}

/// The tests of the envelope's own rule, where the exact values would be an accident of the run.
fn as_in(envelope: &Syscalls, action: Action, shape: &Shape) -> String {
    let rule = envelope
        .rules_of(shape.syscall)
        .iter()
        .find(|rule| rule.action == action && rule.matches(&shape.args));
    rule.filter(|rule| !rule.written.is_empty())
        .map(|rule| inline(&rule.written.clone().into()))
        .unwrap_or_default()
}

fn by_value(Shape { syscall, args, .. }: &Shape) -> Option<String> {
    let arguments = signatures::arguments(syscall);
    let value = |index: usize| spell(args[index], arguments[index].family);
    let equals = |index: usize| format!("{} = \"{}\"", arguments[index].name, value(index));
    let has = |index: usize, bits: i32| args[index] as i32 & bits != 0;
    let tests = match *syscall {
        "ioctl" | "fcntl" => equals(1),
        "prctl" => equals(0),
        "socket" | "socketpair" => {
            let protocol = if args[2] == 0 { "protocol = 0".to_owned() } else { equals(2) };
            format!(
                "{}, type = {{ mask = \"SOCK_TYPE_MASK\", equals = \"{}\" }}, {protocol}",
                equals(0),
                value(1)
            )
        }
        "mmap" | "mprotect" if !has(2, libc::PROT_EXEC) => "prot = { none = \"PROT_EXEC\" }".to_owned(),
        "mmap" if !has(2, libc::PROT_WRITE) && !has(3, libc::MAP_ANONYMOUS) => {
            "prot = { none = \"PROT_WRITE\" }, flags = { none = \"MAP_ANONYMOUS\" }".to_owned()
        }
        _ => return None,
    };
    Some(format!("{{ {tests} }}"))
}
