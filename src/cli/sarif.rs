//! SARIF 2.1.0, which code scanning shows beside a profile's lines.

use qharden_policy::span::Span;
use qharden_policy::text::escape_json;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub(super) struct Entry<'a> {
    pub(super) id: &'a str,
    /// `error`, `warning` or `note`.
    pub(super) level: &'static str,
    pub(super) message: String,
    pub(super) why: &'a str,
    /// The profile as the caller has named it.
    pub(super) profile: &'a Path,
    pub(super) place: Option<&'a Span>,
    pub(super) accepted: Option<&'a str>,
}

/// Relative to the current folder where it lies inside, since that is the repository's root in CI.
fn uri(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    let whole = qharden_policy::semantics::paths::real(&here.join(path));
    let (scheme, path) = whole.strip_prefix(&here).map_or(("file://", &*whole), |inside| ("", inside));
    let encoded = percent_encoding::percent_encode(path.as_os_str().as_bytes(), RESERVED);
    format!("{scheme}{encoded}")
}

const RESERVED: &percent_encoding::AsciiSet =
    &percent_encoding::NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

impl Entry<'_> {
    /// What follows a colon is a path or a name of the user's.
    fn rule(&self) -> &str {
        self.id.split(':').next().unwrap_or_default()
    }

    fn location(&self) -> Value {
        // A built-in profile and an option are in no file, so what comes from them is shown at the profile's start.
        let place = self
            .place
            .filter(|place| qharden_policy::profile::file_of(place.file.as_ref().as_ref()).is_some());
        let own = qharden_policy::profile::file_of(self.profile);
        let file = place.map_or(own.as_deref().unwrap_or(self.profile), |place| Path::new(&*place.file));
        let (line, column) = place.map_or((1, 1), Span::line_and_column);
        json!({ "physicalLocation": {
            "artifactLocation": { "uri": uri(file) },
            "region": { "startLine": line, "startColumn": column },
        } })
    }

    fn result(&self) -> Value {
        // Brackets would start a link, and braces a placeholder.
        let text = self.message.replace('[', "\\[").replace(']', "\\]").replace('{', "{{").replace('}', "}}");
        let suppressions = self.accepted.map(|reason| json!({ "kind": "inSource", "justification": reason }));
        json!({
            "ruleId": self.rule(),
            "level": if self.accepted.is_some() { "note" } else { self.level },
            "message": { "text": text },
            "locations": [self.location()],
            "suppressions": Vec::from_iter(suppressions),
            "properties": { "id": self.id },
        })
    }
}

pub(super) fn render(entries: &[Entry]) -> String {
    let rules = BTreeMap::from_iter(entries.iter().map(|entry| (entry.rule(), entry.why)));
    let rules = rules.iter().map(|(id, why)| json!({ "id": id, "shortDescription": { "text": why } }));
    let driver =
        json!({ "name": "qharden", "version": env!("CARGO_PKG_VERSION"), "rules": Vec::from_iter(rules) });
    let results = Vec::from_iter(entries.iter().map(Entry::result));
    let document = json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{ "tool": { "driver": driver }, "columnKind": "unicodeCodePoints", "results": results }],
    });
    escape_json(&format!("{document:#}\n"))
}
