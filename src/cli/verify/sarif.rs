//! A verification as SARIF: each probe that did not hold, at the line that most likely explains it.

use crate::cli::sarif::{self, Entry};
use crate::review::surface;
use crate::verify::{Finding, Gate, Outcome, Verification};
use qharden_policy::error::Result;
use qharden_policy::profile::outline::Outline;
use qharden_policy::profile::surfaces::SURFACES;
use qharden_policy::semantics::paths::real;
use qharden_policy::span::Span;
use std::path::{Path, PathBuf};

fn place_of<'a>(finding: &Finding, outline: &'a Outline) -> Option<&'a Span> {
    let (kind, path) = finding.id.split_once(':').unwrap_or((&finding.id, ""));
    let granted = outline.grants.iter().rev().find(|(grant, _)| real(&grant.path) == Path::new(path));
    let key = match Vec::from_iter(kind.split('.'))[..] {
        ["limit", key, ..] => format!("limits.{key}"),
        ["exec", ..] => "filesystem.execute_scratch".to_owned(),
        _ => String::new(),
    };
    granted.map(|(_, place)| place).or(outline.keys.get(&key))
}

pub(super) fn render(profiles: &[PathBuf], gates: &[Gate], results: &[Verification]) -> Result<String> {
    let openings = gates.iter().map(|gate| surface::openings(gate.subject())).collect::<Result<Vec<_>>>()?;
    let mut entries = Vec::new();
    for (at, result) in results.iter().enumerate() {
        for finding in result.probes.iter().filter(|finding| finding.outcome >= Outcome::Exposed) {
            let opening =
                SURFACES.iter().zip(&openings[at]).find(|(surface, _)| Some(surface.name) == finding.surface);
            let opened_at = opening.and_then(|(_, opening)| opening.as_ref()?.place.as_ref());
            let fix = finding.fix.as_ref().map(|fix| format!(" Fix: {fix}.")).unwrap_or_default();
            entries.push(Entry {
                id: &finding.id,
                level: match finding.outcome {
                    Outcome::Breached | Outcome::CouldNotCheck => "error",
                    Outcome::Exposed => "warning",
                    _ => "note",
                },
                message: format!(
                    "{} {}: {}.{fix}",
                    finding.id,
                    super::table::word(finding.outcome),
                    finding.detail
                ),
                why: &finding.about,
                profile: &profiles[at],
                place: finding.place.as_ref().or(opened_at).or(place_of(finding, gates[at].outline())),
                accepted: (finding.outcome == Outcome::Accepted).then_some(&finding.detail),
            });
        }
    }
    Ok(sarif::render(&entries))
}
