//! What `check` and the baselines add to a verification.

use super::check::{Finding, Outcome};
use crate::review::Subject;
use crate::review::baseline::Baseline;
use crate::review::lint::{self, EXCESS, Level};
use qharden_policy::Policy;
use qharden_policy::error::Result;
use qharden_policy::profile::outline::Outline;
use qharden_policy::text::toml_string;
use std::collections::BTreeMap;

pub(crate) struct Gate {
    subject: Subject,
    findings: Vec<lint::Finding>,
    pub(super) is_strict: bool,
    /// The probes that the baselines accept, in place of those that the profile does.
    pub(super) accepted: Option<BTreeMap<String, String>>,
    /// Why a profile of version 1 could not be checked.
    pub(super) warning: Option<String>,
}

impl Gate {
    pub(crate) fn new(outline: Outline, baselines: &[Baseline]) -> Result<Self> {
        let is_strict = lint::is_strict(&outline.policy, baselines);
        let subject = Subject::Profile(outline.into());
        let (findings, warning) = match lint::findings(&subject, &[], baselines) {
            Err(error) if !is_strict && baselines.is_empty() => {
                (Vec::new(), Some(format!("`check` did not run: {error}")))
            }
            findings => (findings?, None),
        };
        let accepted = lint::accepted_by(baselines, |policy| policy.accepted_probes.clone());
        Ok(Self { subject, findings, is_strict, accepted, warning })
    }

    pub(crate) fn subject(&self) -> &Subject {
        &self.subject
    }

    pub(crate) fn outline(&self) -> &Outline {
        self.subject.outline().expect("it was made from one")
    }

    pub(super) fn policy(&self) -> &Policy {
        &self.outline().policy
    }

    pub(super) fn is_past_a_baseline(&self) -> bool {
        self.findings.iter().any(|finding| finding.id == EXCESS)
    }

    /// Those of `check`, in the form of probes. What one of `probes` shows is left to that.
    pub(super) fn findings(&self, probes: &[String]) -> Vec<Finding> {
        let mut seen = BTreeMap::<&str, usize>::new();
        let own = self.findings.iter().filter(|finding| !probes.contains(&finding.id));
        Vec::from_iter(own.map(|finding| {
            let lint::Finding { id, level, message, place, why, fix, accepted, surface } = finding;
            let fails = *level == Level::Warning && (self.is_strict || id == EXCESS);
            let mut detail = place.as_ref().map_or(message.clone(), |place| format!("{place}: {message}"));
            accepted.iter().for_each(|reason| detail = format!("{reason} ({detail})"));
            let (outcome, fix) = match accepted {
                Some(_) => (Outcome::Accepted, None),
                None if !fails => (Outcome::Noted, Some(fix.clone())),
                None if self.accepted.is_some() => (Outcome::Breached, Some(fix.clone())),
                None => {
                    let accept =
                        format!("accept it under [check.accept] with {} = \"the reason\"", toml_string(id));
                    (Outcome::Breached, Some(format!("{fix}; or {accept}")))
                }
            };
            let id = match *seen.entry(id).and_modify(|count| *count += 1).or_insert(1) {
                1 => format!("check.{id}"),
                count => format!("check.{id}:{count}"),
            };
            let (about, place, surface) = (why.clone(), place.clone(), surface.map(|surface| surface.name));
            Finding { id, about, outcome, by: Vec::new(), detail, fix, seconds: 0.0, surface, place }
        }))
    }
}
