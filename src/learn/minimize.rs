//! Refuses each learned syscall in turn, and drops those that the workload does without.

use super::study::{self, Standard, Study};
use super::tally::Need;
use super::{floor, replay};
use qharden_policy::error::Result;
use qharden_runtime::Sandbox;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(super) fn drop_what_is_not_needed(study: &mut Study) -> Result<()> {
    // Each with the first run that makes the call.
    let mut candidates: BTreeMap<&'static str, usize> = BTreeMap::new();
    for (need, askers) in &study.tally.needs {
        if let Need::Call(permit) = need
            && permit.quiet_errno.is_none()
            && !floor::calls().any(|(shape, _)| shape.syscall == permit.syscall)
        {
            let first = candidates.entry(permit.syscall).or_insert(askers.position);
            *first = askers.position.min(*first);
        }
    }
    for (syscall, first) in candidates {
        study.dropped.insert(syscall);
        if !all_pass(study, syscall, first)? {
            study.dropped.remove(syscall);
        }
    }
    Ok(())
}

fn all_pass(study: &Study, syscall: &str, first: usize) -> Result<bool> {
    let (request, sandbox) = (study.request, Sandbox::new(&replay::candidate(study)?)?);
    let has_failed = AtomicBool::new(false);
    request.each_item(&format!("trying without {syscall}"), |item| {
        let standard = study.standards[item.position];
        if item.position >= first && standard != Standard::Nothing && !has_failed.load(Relaxed) {
            let outcome = request.run(&sandbox, item, false)?;
            let is_same = [Standard::Pass, Standard::Print(study::digest(&outcome))].contains(&standard);
            // A program that falls back on another call has not done without.
            let is_clean =
                outcome.report.denials.iter().all(|denial| study.tally.seen.contains(denial.name.as_str()));
            has_failed
                .fetch_or(super::workload::problem(&outcome).is_some() || !is_same || !is_clean, Relaxed);
        }
        Ok(())
    })?;
    Ok(!has_failed.into_inner())
}
