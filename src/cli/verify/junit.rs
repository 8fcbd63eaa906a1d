//! A verification as JUnit XML. A probe that is masked or accepted is skipped, never passed.

use super::table::group_of;
use crate::verify::{Finding, Outcome, Verification};
use qharden_policy::text::printable;

fn escape(text: &str) -> String {
    let entity = |c: char| match c {
        '&' | '<' | '>' | '"' | '\'' | '\n' | '\t' => format!("&#{};", c as u32),
        '\u{fffe}' | '\u{ffff}' => char::REPLACEMENT_CHARACTER.into(),
        c => c.into(),
    };
    printable(text).chars().map(entity).collect()
}

fn element(outcome: Outcome) -> Option<&'static str> {
    match outcome {
        Outcome::Held => None,
        Outcome::Masked | Outcome::Exposed | Outcome::Noted | Outcome::Accepted => Some("skipped"),
        Outcome::CouldNotCheck => Some("error"),
        Outcome::Breached => Some("failure"),
    }
}

fn case(suite: &str, finding: &Finding) -> String {
    let by = if finding.by.is_empty() { String::new() } else { format!(" by {}", finding.by.join(" + ")) };
    let message = escape(&format!("{:?}{by}: {}", finding.outcome, finding.detail));
    let body = escape(&format!(
        "{}{}",
        finding.about,
        finding.fix.as_ref().map(|fix| format!("\nfix: {fix}")).unwrap_or_default()
    ));
    let inner = match element(finding.outcome) {
        Some(element) => format!("<{element} message=\"{message}\">{body}</{element}>"),
        None => format!("<system-out>{message}</system-out>"),
    };
    let (group, name) = (escape(group_of(finding)), escape(&finding.id));
    format!(
        "    <testcase classname=\"{suite}.{group}\" name=\"{name}\" time=\"{}\">{inner}</testcase>\n",
        finding.seconds
    )
}

pub(super) fn render(results: &[Verification]) -> String {
    let suite = |result: &Verification| {
        let count =
            |name| result.probes.iter().filter(|finding| element(finding.outcome) == Some(name)).count();
        let (name, [failures, errors, skipped]) =
            (escape(&result.profile.name), ["failure", "error", "skipped"].map(count));
        let cases: String = result.probes.iter().map(|finding| case(&name, finding)).collect();
        format!(
            "  <testsuite name=\"{name}\" tests=\"{}\" failures=\"{failures}\" errors=\"{errors}\" skipped=\"{skipped}\" time=\"{}\">\n{cases}  </testsuite>\n",
            result.probes.len(),
            result.seconds
        )
    };
    let suites: String = results.iter().map(suite).collect();
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"qharden verify\">\n{suites}</testsuites>\n"
    )
}
