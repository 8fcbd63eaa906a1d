//! The policy that a workload is traced under.

use qharden_policy::error::Result;
use qharden_policy::limits::Limit;
use qharden_policy::profile::{builtin, rules::canonicalize};
use qharden_policy::syscalls::{Action, Rule};
use qharden_policy::{Access, Grant, Policy};

/// `start` with the envelope's room added. What `start` refuses in so many words stays refused.
pub(crate) fn widen(start: &Policy) -> Result<Policy> {
    let mut wide = Policy::from_toml("envelope", builtin::ENVELOPE)?;
    let mut syscalls = (*wide.syscalls).clone();
    syscalls.errno = start.syscalls.errno;
    for (name, rules) in &start.syscalls.rules {
        let merged = syscalls.rules.entry(name).or_default();
        // What it does without, it need not be given.
        if rules.iter().all(|rule| rule.action == Action::Quiet && rule.conditions.is_empty()) {
            merged.clear();
        }
        merged.extend(rules.iter().map(Rule::clone));
        canonicalize(merged);
    }
    let mut policy = start.clone();
    policy.grants.append(&mut wide.grants);
    (policy.syscalls, policy.execute_scratch) = (syscalls.into(), true);
    for limits in policy.compile.iter_mut().map(|compile| &mut compile.limits).chain([&mut policy.limits]) {
        Limit::ALL.into_iter().for_each(|limit| limits.raise(limit, wide.limits[limit]));
    }
    Ok(policy)
}

/// The trace shows whether a path that was given for reading is also run.
pub(super) fn with_runnable_inputs(envelope: &Policy) -> Policy {
    let mut policy = envelope.clone();
    let given =
        envelope.grants.iter().filter(|(grant, origin)| origin.is_none() && grant.access == Access::Read);
    let is_writable =
        |path| envelope.grants.keys().any(|grant| grant.access == Access::Write && grant.path == path);
    for (grant, _) in given.filter(|(grant, _)| !is_writable(grant.path.clone())) {
        policy.grants.insert(Grant { access: Access::Execute, ..grant.clone() }, None);
    }
    policy
}
