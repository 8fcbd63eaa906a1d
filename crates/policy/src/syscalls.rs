//! What a policy says about syscalls, and the plain evaluator that defines its meaning.

use super::signatures::Width;
use super::tables::Arch;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A syscall as seccomp sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub audit_arch: u32,
    pub number: u32,
    pub args: [u64; 6],
}

impl Call {
    /// `None` if this architecture has no such syscall.
    pub fn native(syscall: &str, args: [u64; 6]) -> Option<Self> {
        Some(Self { audit_arch: Arch::NATIVE.audit_id(), number: Arch::NATIVE.number(syscall)?, args })
    }

    pub fn is_foreign_to(&self, arch: Arch) -> bool {
        self.audit_arch != arch.audit_id() || arch.is_x32(self.number)
    }
}

/// A test of one argument. Ranges are unsigned and inclusive.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Test {
    OneOf { mask: u64, values: Vec<u64> },
    NoneOf { mask: u64, values: Vec<u64> },
    Range { min: u64, max: u64 },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Condition {
    pub index: u8,
    pub width: Width,
    pub test: Test,
}

impl Condition {
    pub fn holds(&self, args: &[u64; 6]) -> bool {
        let argument = args[usize::from(self.index)] & self.width.mask();
        match &self.test {
            Test::OneOf { mask, values } => values.contains(&(argument & mask)),
            Test::NoneOf { mask, values } => !values.contains(&(argument & mask)),
            Test::Range { min, max } => (*min..=*max).contains(&argument),
        }
    }

    /// Whether this fixes every bit that `other` reads, and only to values that fail it.
    fn rules_out(&self, other: &Self) -> bool {
        let read = match other.test {
            Test::OneOf { mask, .. } | Test::NoneOf { mask, .. } => mask & other.width.mask(),
            Test::Range { .. } => other.width.mask(),
        };
        matches!(&self.test, Test::OneOf { mask, values } if self.index == other.index
            && read & !(mask & self.width.mask()) == 0
            && values.iter().all(|value| !other.holds(&[*value; 6])))
    }
}

/// What a rule does with the calls it matches. `kill` beats `deny`, which beats `allow`.
/// `quiet` refuses nothing by itself: it marks a refusal as harmless.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Kill,
    Deny,
    #[default]
    Allow,
    Quiet,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub action: Action,
    /// All of them must hold. None means every call.
    pub conditions: Vec<Condition>,
    pub errno: Option<i32>,
    /// The conditions as their author spelled them.
    #[serde(skip)]
    pub written: toml::Table,
    #[serde(skip)]
    pub reason: Option<String>,
    /// No author wrote it: it opens or closes a kernel surface.
    #[serde(skip)]
    pub is_of_surface: bool,
}

impl Rule {
    pub fn matches(&self, args: &[u64; 6]) -> bool {
        self.conditions.iter().all(|condition| condition.holds(args))
    }

    /// True only if no call matches both this and `conditions`. It may be false even then.
    pub fn is_apart_from(&self, conditions: &[Condition]) -> bool {
        let clash =
            |ours: &Condition| conditions.iter().any(|other| ours.rules_out(other) || other.rules_out(ours));
        self.conditions.iter().any(clash)
    }

    /// Whether this rule is what an entry of the `allow`, `deny` or `quiet` list means.
    pub fn is_plain(&self, action: Action) -> bool {
        self.action == action && self.conditions.is_empty() && self.errno.is_none()
    }
}

/// What happens to a refused call when no rule says otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Refusal {
    #[default]
    Errno,
    Kill,
}

/// The policy's answer to one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allow,
    /// Fails with this errno and is reported.
    Refuse(i32),
    /// Fails with this errno and is not reported.
    Quiet(i32),
    /// Ends the run and is reported.
    Kill,
}

/// What a profile says about kernel surfaces. The rules already hold all that follows from it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Kernel {
    /// A bit for each surface in `kernel.allow`.
    pub named: u64,
    /// Whether the profile is of version 2.
    pub closes_the_rest: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound(deserialize = "'de: 'static"))]
pub struct Syscalls {
    pub default: Refusal,
    pub errno: i32,
    /// Each list is sorted by action. Among rules of one action, the first match counts.
    pub rules: BTreeMap<&'static str, Vec<Rule>>,
    #[serde(skip)]
    pub kernel: Kernel,
}

impl Default for Syscalls {
    fn default() -> Self {
        Self {
            default: Refusal::Errno,
            errno: libc::EPERM,
            rules: BTreeMap::new(),
            kernel: Kernel::default(),
        }
    }
}

impl Syscalls {
    pub fn rules_of(&self, syscall: &str) -> &[Rule] {
        self.rules.get(syscall).map_or(&[], Vec::as_slice)
    }

    /// Whether some arguments might get `syscall` through.
    pub fn may_allow(&self, syscall: &str) -> bool {
        let refuses_all = |rule: &Rule| rule.action < Action::Allow && rule.conditions.is_empty();
        let rules = self.rules_of(syscall);
        rules.iter().any(|rule| rule.action == Action::Allow) && !rules.iter().any(refuses_all)
    }

    /// The answer to a refused call. `errno` comes from the `deny` rule that refused it, if any.
    pub fn refusal(&self, syscall: &str, errno: Option<i32>, quiet: Option<&Rule>) -> Verdict {
        // libc falls back to `clone`, whose flags a filter can read, only on ENOSYS.
        if syscall == "clone3" && errno.is_none() {
            return Verdict::Quiet(libc::ENOSYS);
        }
        match (quiet, errno, self.default) {
            (Some(quiet), ..) => Verdict::Quiet(errno.or(quiet.errno).unwrap_or(self.errno)),
            (None, Some(errno), _) => Verdict::Refuse(errno),
            (None, None, Refusal::Errno) => Verdict::Refuse(self.errno),
            (None, None, Refusal::Kill) => Verdict::Kill,
        }
    }

    /// The reference evaluator. The compiled filter must agree with it on every call.
    pub fn decide(&self, arch: Arch, call: &Call) -> Verdict {
        if call.is_foreign_to(arch) {
            return Verdict::Kill;
        }
        let Some(syscall) = arch.name(call.number) else {
            return Verdict::Quiet(libc::ENOSYS);
        };
        let matching = |action: Action| {
            let mut rules = self.rules_of(syscall).iter();
            rules.find(|rule| rule.action == action && rule.matches(&call.args))
        };
        if matching(Action::Kill).is_some() {
            Verdict::Kill
        } else if let Some(deny) = matching(Action::Deny) {
            self.refusal(syscall, deny.errno, matching(Action::Quiet))
        } else if matching(Action::Allow).is_some() {
            Verdict::Allow
        } else {
            self.refusal(syscall, None, matching(Action::Quiet))
        }
    }
}
