//! Kernel surfaces: the parts of the kernel that few programs need and that exploits often do.

mod build;
pub mod close;
mod table;
#[cfg(test)]
mod tests;

use crate::syscalls::{Condition, Syscalls};
use crate::text::{quoted, suggest};
use rustc_hash::FxHashMap;
use std::sync::LazyLock;

const WHY_RARE_CALL: &str = "few programs need it, so its kernel code is little tested";
const WHY_RARE_PROTOCOL: &str =
    "each rare family and protocol is a module that few have tested, and asking loads it";

#[derive(Debug)]
pub struct Surface {
    pub name: &'static str,
    pub why: &'static str,
    /// Its place in [`crate::syscalls::Kernel::named`].
    pub bit: u64,
    /// What a kernel without it answers. `None` is the profile's errno.
    pub errno: Option<i32>,
    /// A call whose flags lead to two surfaces needs both.
    pub parts: Vec<Part>,
    /// What common libraries try and then do without. Such a refusal is not reported.
    pub routine: Vec<Part>,
}

/// The calls of one syscall that meet every condition.
#[derive(Debug)]
pub struct Part {
    pub syscall: &'static str,
    pub conditions: Vec<Condition>,
    /// The id under which `verify` fails on it in a profile of either version.
    pub probe: Option<String>,
}

impl Part {
    pub fn holds(&self, syscall: &str, args: &[u64; 6]) -> bool {
        self.syscall == syscall && self.conditions.iter().all(|condition| condition.holds(args))
    }
}

pub static SURFACES: LazyLock<Vec<Surface>> = LazyLock::new(table::all);

impl Surface {
    /// Whether it has a reason of its own, beyond being rare.
    pub fn is_singular(&self) -> bool {
        ![WHY_RARE_CALL, WHY_RARE_PROTOCOL].contains(&self.why)
    }

    /// What accepts it, as a finding and as a probe.
    pub fn id(&self) -> String {
        format!("surface.{}", self.name)
    }

    /// What opens it, in a profile.
    pub fn line(&self) -> String {
        format!("kernel.allow = [\"{}\"]", self.name)
    }

    pub fn is_named_by(&self, policy: &Syscalls) -> bool {
        policy.kernel.named & self.bit != 0
    }

    pub fn is_closed_by(&self, policy: &Syscalls) -> bool {
        policy.kernel.closes_the_rest && !self.is_named_by(policy)
    }
}

pub fn all_of_call(syscall: &str, args: &[u64; 6]) -> impl Iterator<Item = &'static Surface> {
    static BY_SYSCALL: LazyLock<FxHashMap<&str, Vec<&Surface>>> = LazyLock::new(|| {
        let mut all = FxHashMap::<_, Vec<&Surface>>::default();
        for (surface, part) in
            SURFACES.iter().flat_map(|surface| surface.parts.iter().map(move |part| (surface, part)))
        {
            let known = all.entry(part.syscall).or_default();
            known.extend(known.last().is_none_or(|last| last.bit != surface.bit).then_some(surface));
        }
        all
    });
    let candidates = BY_SYSCALL.get(syscall).into_iter().flatten().copied();
    candidates.filter(|surface| surface.parts.iter().any(|part| part.holds(syscall, args)))
}

pub fn of_call(syscall: &str, args: &[u64; 6]) -> Option<&'static Surface> {
    all_of_call(syscall, args).next()
}

/// Letter case is free, and `_` is as good as `-`.
pub fn named(name: &str) -> Result<&'static Surface, String> {
    let plain = name.trim().to_ascii_lowercase().replace('_', "-");
    SURFACES.iter().find(|surface| surface.name == plain).ok_or_else(|| {
        let is_call = |surface: &&Surface| surface.parts.iter().any(|part| part.syscall == name);
        let hint = match Vec::from_iter(SURFACES.iter().filter(is_call).map(|surface| quoted(surface.name))) {
            holders if holders.is_empty() => {
                let names = SURFACES.iter().map(|surface| surface.name);
                suggest(&plain, names, "`qharden profile surface base` lists them")
            }
            holders => format!("; that is a syscall, which leads to {}", holders.join(", ")),
        };
        format!("unknown kernel surface {}{hint}", quoted(name))
    })
}
