//! What is likely a mistake in a policy, with why it matters and how to fix it.

mod calls;
mod contents;
mod dead;
mod kernel;
mod network;
mod paths;
mod settings;

use super::Subject;
use super::baseline::{self, Baseline};
use qharden_policy::Policy;
use qharden_policy::error::Result;
use qharden_policy::profile::secrets::is_credential;
use qharden_policy::profile::surfaces::Surface;
use qharden_policy::semantics::sets::Sets;
use qharden_policy::span::Span;
use qharden_policy::text::quoted;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    Warning,
    /// It fails nothing.
    Note,
}

#[derive(Debug)]
pub(crate) struct Finding {
    /// What an acceptance names. Where a probe shows the same fault, it is that probe's.
    pub(crate) id: String,
    pub(crate) level: Level,
    pub(crate) message: String,
    pub(crate) place: Option<Span>,
    pub(crate) why: String,
    pub(crate) fix: String,
    /// The reason for which it may stay.
    pub(crate) accepted: Option<String>,
    /// The kernel surface that it is about. That surface's id accepts it too.
    pub(crate) surface: Option<&'static Surface>,
}

impl Finding {
    fn new(id: impl Into<String>, place: Option<&Span>, [message, why, fix]: [&str; 3]) -> Self {
        let (message, why, fix) = (message.to_owned(), why.to_owned(), fix.to_owned());
        Self {
            id: id.into(),
            level: Level::Warning,
            message,
            place: place.cloned(),
            why,
            fix,
            accepted: None,
            surface: None,
        }
    }

    fn about(self, surface: &'static Surface) -> Self {
        Self { surface: Some(surface), ..self }
    }

    fn ids(&self) -> impl Iterator<Item = String> + use<> {
        [self.id.clone()].into_iter().chain(self.surface.map(Surface::id))
    }

    fn into_note(self) -> Self {
        Self { level: Level::Note, ..self }
    }
}

/// The id of what goes beyond a baseline, which nothing can accept.
pub(crate) const EXCESS: &str = "baseline";

/// Whether what version 2 has added to `check` and `verify` fails this policy. If not, it is only noted.
pub(crate) fn is_strict(policy: &Policy, baselines: &[Baseline]) -> bool {
    baselines.iter().map(|baseline| &baseline.policy).chain([policy]).any(|policy| policy.version() >= 2)
}

/// Under baselines, only what every one of them accepts is accepted.
pub(crate) fn accepted_by(baselines: &[Baseline], table: impl Fn(&Policy) -> Reasons) -> Option<Reasons> {
    let all = baselines.iter().map(|baseline| table(&baseline.policy));
    all.reduce(|first, other| first.into_iter().filter(|(id, _)| other.contains_key(id)).collect())
}

type Reasons = BTreeMap<String, String>;

/// `accepted` holds ids with reasons, besides those in the profile.
pub(crate) fn findings(
    subject: &Subject,
    accepted: &[(String, String)],
    baselines: &[Baseline],
) -> Result<Vec<Finding>> {
    let policy = subject.outline().map(|outline| &outline.policy);
    let is_strict = policy.is_some_and(|policy| is_strict(policy, baselines));
    let mut findings = Sets::with(|sets| {
        let of_calls =
            calls::findings(sets, subject).into_iter().chain(kernel::findings(sets, subject, is_strict));
        Vec::from_iter(of_calls.chain(dead::findings(sets, subject)))
    })?;
    let in_profile = |policy: &Policy| {
        Reasons::from_iter(policy.accepted_probes.clone().into_iter().chain(policy.accepted_findings.clone()))
    };
    let own = || accepted.iter().cloned().chain(policy.map(in_profile).unwrap_or_default()).collect();
    let reasons = accepted_by(baselines, in_profile).unwrap_or_else(own);
    if let Some(outline) = subject.outline() {
        qharden_policy::plan::check(&outline.policy)?;
        findings.extend(paths::findings(outline).into_iter().chain(network::findings(outline)));
        let newer = contents::findings(outline, &findings).into_iter().chain(settings::findings(outline));
        findings.extend(newer.map(|finding| if is_strict { finding } else { finding.into_note() }));
        for (id, place) in &outline.accepted {
            if findings.iter().all(|finding| finding.ids().all(|known| known != *id)) {
                let message = format!("no finding has the id {}", quoted(id));
                let words = [&message, "it would hide the finding if that came back", "remove this entry"];
                findings.push(Finding::new("accept.stale", Some(place), words).into_note());
            }
        }
    }
    for finding in &mut findings {
        // A path's id is its spelling, which in another folder means another path.
        let grants = subject.outline().into_iter().flat_map(|outline| &outline.grants);
        let mut granted = grants.filter(|(_, place)| finding.place.as_ref().is_some_and(|own| own.is(place)));
        let is_meant = granted.all(|(grant, _)| {
            baselines
                .iter()
                .all(|baseline| baseline.policy.grants.keys().any(|known| known.path == grant.path))
        });
        finding.accepted = finding.ids().find_map(|id| reasons.get(&id)).filter(|_| is_meant).cloned();
    }
    for baseline in baselines {
        findings.splice(..0, excess(subject, baseline)?);
    }
    if policy.is_some_and(|policy| policy.env.iter().any(|(key, value)| is_credential(key, value))) {
        findings.iter_mut().for_each(|finding| finding.place = finding.place.as_ref().map(Span::alone));
    }
    if let Some(thread) = subject.thread() {
        findings
            .iter_mut()
            .for_each(|finding| finding.message += &format!(", in the thread {}", quoted(thread)));
    }
    findings.sort_by_key(|finding| finding.level);
    Ok(findings)
}

fn excess(subject: &Subject, baseline: &Baseline) -> Result<Vec<Finding>> {
    let policy = subject.outline().map(|outline| &outline.policy);
    let gains =
        policy.map_or_else(|| baseline.excess_calls(subject.rules()), |policy| baseline.excess(policy))?;
    let finding = |gain| {
        let place = baseline::place_of(subject, &gain);
        let message = format!(
            "it allows {}, and the baseline {} does not",
            gain.in_full(),
            quoted(&baseline.reference)
        );
        let why = gain.danger.unwrap_or("the baseline is the most that any profile may allow");
        Finding::new(EXCESS, place.as_ref(), [&message, why, baseline.remedy(policy)])
    };
    Ok(gains.into_iter().map(finding).collect())
}
