//! A verification for people: one line for each group, and a few for each probe that needs attention.

use crate::verify::{Finding, Outcome, Verification};
use qharden_policy::text::printable;
use std::collections::BTreeSet;

const OUTCOMES: [(Outcome, &str, &str); 7] = [
    (Outcome::Held, "held", "32"),
    (Outcome::Masked, "masked", "2"),
    (Outcome::Exposed, "exposed", "36"),
    (Outcome::Noted, "noted", "36"),
    (Outcome::Accepted, "accepted", "33"),
    (Outcome::CouldNotCheck, "could not check", "1;33"),
    (Outcome::Breached, "breached", "1;31"),
];

pub(super) fn word(outcome: Outcome) -> &'static str {
    OUTCOMES[outcome as usize].1
}

struct Painter {
    colour: bool,
}

impl Painter {
    fn paint(&self, outcome: Outcome, text: impl Fn(&str) -> String) -> String {
        let (_, word, code) = OUTCOMES[outcome as usize];
        if self.colour { format!("\x1b[{code}m{}\x1b[0m", text(word)) } else { text(word) }
    }

    fn counts(&self, findings: &[&Finding]) -> String {
        let count = |(outcome, ..): (Outcome, &str, &str)| {
            let count = findings.iter().filter(|finding| finding.outcome == outcome).count();
            (count > 0).then(|| self.paint(outcome, |word| format!("{count} {word}")))
        };
        OUTCOMES.into_iter().filter_map(count).collect::<Vec<_>>().join(", ")
    }

    fn finding(&self, finding: &Finding) -> String {
        let by =
            if finding.by.is_empty() { String::new() } else { format!(" by {}", finding.by.join(" + ")) };
        let outcome = self.paint(finding.outcome, str::to_owned);
        let mut text =
            format!("    {} {outcome}{by}: {}\n", one_line(&finding.id), one_line(&finding.detail));
        if let Some(fix) = &finding.fix {
            text += &format!("        {}\n        fix: {}\n", one_line(&finding.about), one_line(fix));
        }
        text
    }
}

fn one_line(text: &str) -> String {
    printable(text).replace('\n', " ")
}

pub(super) fn group_of(finding: &Finding) -> &str {
    finding.id.split('.').next().unwrap_or_default()
}

pub(super) fn render(result: &Verification, verbose: bool, colour: bool) -> String {
    let painter = Painter { colour };
    let mut text = format!(
        "{} ({}{})\n",
        one_line(&result.profile.name),
        result.target,
        if result.warm { ", warm" } else { "" }
    );
    let mut groups: Vec<&str> = Vec::new();
    for group in result.probes.iter().map(group_of) {
        groups.extend(Some(group).filter(|group| !groups.contains(group)));
    }
    for group in groups {
        let findings: Vec<&Finding> =
            result.probes.iter().filter(|finding| group_of(finding) == group).collect();
        let held = findings.iter().filter(|finding| finding.outcome == Outcome::Held);
        let layers: Vec<&str> = held
            .flat_map(|finding| finding.by.iter().copied())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        let layers = if (1..=4).contains(&layers.len()) {
            format!("  ({})", layers.join(", "))
        } else {
            String::new()
        };
        text += &format!("  {group:<10} {}{layers}\n", painter.counts(&findings));
        // One note of `check` names all the surfaces that version 1 leaves open.
        let is_news = |finding: &Finding| {
            finding.outcome > if group == "check" { Outcome::Exposed } else { Outcome::Noted }
        };
        let shown = findings.iter().filter(|finding| verbose || is_news(finding));
        text.extend(shown.map(|finding| painter.finding(finding)));
    }
    let exposed = result.probes.iter().filter(|finding| finding.outcome == Outcome::Exposed);
    let exposed: BTreeSet<&str> = exposed.filter_map(|finding| finding.id.split(':').next()).collect();
    if !exposed.is_empty() {
        text +=
            &format!("Exposed, because this host cannot stop them: {}\n", Vec::from_iter(exposed).join(" "));
    }
    text.extend(result.weaker.iter().map(|gap| format!("Weaker here: {}\n", one_line(gap))));
    let all: Vec<&Finding> = result.probes.iter().collect();
    let plural = if all.len() == 1 { "" } else { "s" };
    text + &format!("{} probe{plural} in {:.1}s: {}\n", all.len(), result.seconds, painter.counts(&all))
}
