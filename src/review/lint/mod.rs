//! What is likely a mistake in a policy, with why it matters and how to fix it.

mod calls;
mod dead;
mod network;
mod paths;

use super::Subject;
use qharden_policy::error::Result;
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
        }
    }

    fn into_note(self) -> Self {
        Self { level: Level::Note, ..self }
    }
}

/// `accepted` holds ids with reasons, besides those in the profile.
pub(crate) fn findings(subject: &Subject, accepted: &[(String, String)]) -> Result<Vec<Finding>> {
    let mut findings = Sets::with(|sets| {
        Vec::from_iter(calls::findings(sets, subject).into_iter().chain(dead::findings(sets, subject)))
    })?;
    let mut reasons: BTreeMap<&str, &String> =
        accepted.iter().map(|(id, reason)| (id.as_str(), reason)).collect();
    if let Some(outline) = subject.outline() {
        qharden_policy::plan::check(&outline.policy)?;
        findings.extend(paths::findings(outline).into_iter().chain(network::findings(outline)));
        let in_profile = outline.policy.accepted_probes.iter().chain(&outline.policy.accepted_findings);
        reasons.extend(in_profile.map(|(id, reason)| (id.as_str(), reason)));
        for (id, place) in &outline.accepted {
            if findings.iter().all(|finding| finding.id != *id) {
                let message = format!("no finding has the id {}", quoted(id));
                let words = [&message, "it would hide the finding if that came back", "remove this entry"];
                findings.push(Finding::new("accept.stale", Some(place), words).into_note());
            }
        }
    }
    for finding in &mut findings {
        finding.accepted = reasons.get(finding.id.as_str()).map(|reason| reason.to_string());
        if let Some(thread) = subject.thread() {
            finding.message += &format!(", in the thread {}", quoted(thread));
        }
    }
    findings.sort_by_key(|finding| finding.level);
    Ok(findings)
}
