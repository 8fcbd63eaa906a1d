//! `qharden profile check`.

use super::{ForeignOptions, one_line, place_json, print_json};
use crate::cli::baselines::Baselines;
use crate::cli::sarif;
use crate::cli::{EXIT_NEGATIVE, EXIT_USAGE, print, print_to_stderr};
use crate::review::Subject;
use crate::review::baseline::Baseline;
use crate::review::lint::{self, Finding, Level};
use qharden_policy::error::{Error, Result};
use qharden_policy::profile::source::Source;
use qharden_policy::span::Span;
use qharden_policy::text::toml_string;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub(in crate::cli) struct Args {
    /// Built-in profiles, names in your config folder, or files, which may be another tool's
    #[arg(required = true, value_name = "PROFILE")]
    profiles: Vec<PathBuf>,
    /// How to print the findings
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Let a finding stay, as an entry under [check.accept] does
    #[arg(long, value_name = "ID=REASON", value_parser = acceptance)]
    accept: Vec<(String, String)>,
    #[command(flatten)]
    baselines: Baselines,
    #[command(flatten)]
    foreign: ForeignOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// SARIF 2.1.0, for code scanning
    Sarif,
}

fn acceptance(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(_, reason)| !reason.trim().is_empty());
    parts
        .map(|(id, reason)| (id.trim().to_owned(), reason.to_owned()))
        .ok_or("say why it may stay, after a `=`")
}

struct Checked<'a> {
    reference: &'a Path,
    is_readable: bool,
    is_foreign: bool,
    has_baseline: bool,
    findings: Result<Vec<Finding>>,
}

pub(super) fn main(args: &Args) -> Result<u8> {
    let baselines = args.baselines.all()?;
    let all = Vec::from_iter(args.profiles.iter().map(|reference| Checked::new(reference, args, baselines)));
    if args.json || args.format == Format::Json {
        print_json(&json!({ "schema": 1, "profiles": Vec::from_iter(all.iter().map(Checked::json)) }))?;
    } else if args.format == Format::Sarif {
        print(&sarif::render(&Vec::from_iter(all.iter().flat_map(Checked::sarif))))?;
    } else {
        all.iter().try_for_each(Checked::print)?;
    }
    Ok(all.iter().map(Checked::exit_code).max().unwrap_or(0))
}

impl<'a> Checked<'a> {
    fn new(reference: &'a Path, args: &Args, baselines: &[Baseline]) -> Self {
        let source = Source::find(reference, Path::new("")).map_err(Error::input);
        let is_readable = source.is_ok();
        let subjects = source.and_then(|source| Subject::all_in(source, &args.foreign.setting()));
        let is_foreign = matches!(subjects.as_deref(), Ok([Subject::Foreign(_), ..]));
        let findings = subjects.and_then(|subjects| {
            subjects.iter().map(|subject| lint::findings(subject, &args.accept, baselines)).collect()
        });
        let findings = findings.map(|lists: Vec<Vec<Finding>>| lists.into_iter().flatten().collect());
        Self { reference, is_readable, is_foreign, has_baseline: !baselines.is_empty(), findings }
    }

    fn standing(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().flatten().filter(|finding| finding.accepted.is_none())
    }

    fn warnings(&self) -> usize {
        self.standing().filter(|finding| finding.level == Level::Warning).count()
    }

    fn exit_code(&self) -> u8 {
        match self.findings {
            Ok(_) if self.warnings() == 0 => 0,
            _ if self.is_readable => EXIT_NEGATIVE,
            _ => EXIT_USAGE,
        }
    }

    fn json(&self) -> Value {
        let findings = match &self.findings {
            Err(error) => {
                vec![json!({ "id": "invalid", "level": "error", "message": cause(error), "place": place_json(error.place.as_deref()) })]
            }
            Ok(findings) => Vec::from_iter(findings.iter().map(|Finding { id, level, message, place, why, fix, accepted, surface }| {
                let (place, surface) = (place_json(place.as_ref()), surface.map(|surface| surface.name));
                json!({ "id": id, "level": level, "message": message, "place": place, "why": why, "fix": fix, "accepted": accepted, "surface": surface })
            })),
        };
        json!({ "profile": self.reference.to_string_lossy(), "ok": self.exit_code() == 0, "findings": findings })
    }

    fn sarif(&self) -> Vec<sarif::Entry<'_>> {
        let profile = self.reference;
        match &self.findings {
            Err(error) => {
                let (message, why, place) =
                    (cause(error), "the profile cannot be used", error.place.as_deref());
                vec![sarif::Entry {
                    id: "invalid",
                    level: "error",
                    message,
                    why,
                    profile,
                    place,
                    accepted: None,
                }]
            }
            Ok(findings) => Vec::from_iter(findings.iter().map(|finding| sarif::Entry {
                id: &finding.id,
                level: if finding.level == Level::Warning { "error" } else { "note" },
                message: format!("{}. Why: {}. Fix: {}.", finding.message, finding.why, finding.fix),
                why: &finding.why,
                profile,
                place: finding.place.as_ref(),
                accepted: finding.accepted.as_deref(),
            })),
        }
    }

    fn print(&self) -> Result<()> {
        let name = one_line(self.reference.display());
        if let Err(error) = &self.findings {
            print_to_stderr(&diagnostic(
                &format!("error: {}", cause(error)),
                &name,
                error.place.as_deref(),
                &[],
            ));
            return Ok(());
        }
        for Finding { id, level, message, place, why, fix, surface, .. } in self.standing() {
            let mut remarks = vec![format!("why: {why}"), format!("fix: {fix}")];
            remarks.extend(surface.map(|surface| format!("kernel surface: {}", surface.name)));
            remarks.extend((*level == Level::Warning && id != lint::EXCESS).then(|| match self.is_foreign {
                _ if self.has_baseline => {
                    format!("only the baseline can accept it, with {} under [check.accept]", toml_string(id))
                }
                true => format!("to accept it: --accept '{id}=the reason'"),
                false => format!("to accept it: {} = \"the reason\" under [check.accept]", toml_string(id)),
            }));
            let level = if *level == Level::Warning { "warning" } else { "note" };
            print_to_stderr(&diagnostic(
                &format!("{level}[{id}]: {message}"),
                &name,
                place.as_ref(),
                &remarks,
            ));
        }
        print(&match self.warnings() {
            0 => format!("{name}: ok\n"),
            1 => format!("{name}: 1 warning\n"),
            count => format!("{name}: {count} warnings\n"),
        })
    }
}

/// The message without its place.
fn cause(error: &Error) -> String {
    let (message, place) = (error.to_string(), error.place.as_ref().map(|place| format!("{place}: ")));
    message.strip_prefix(&place.unwrap_or_default()).unwrap_or(&message).to_owned()
}

fn diagnostic(title: &str, name: &str, place: Option<&Span>, remarks: &[String]) -> String {
    let number = place.map(|place| place.line_and_column().0.to_string()).unwrap_or_default();
    let margin = " ".repeat(number.len().max(1));
    let mut lines =
        vec![title.to_owned(), format!("{margin}--> {}", place.map_or(name.to_owned(), Span::to_string))];
    if let Some([before, marked, after]) = place.map(Span::excerpt) {
        let marks = " ".repeat(before.chars().count()) + &"^".repeat(marked.chars().count().max(1));
        lines.extend([
            format!("{margin} |"),
            format!("{number} | {before}{marked}{after}"),
            format!("{margin} | {marks}"),
        ]);
    }
    lines.extend(remarks.iter().map(|remark| format!("{margin} = {remark}")));
    String::from_iter(lines.iter().map(|line| one_line(line) + "\n")) + "\n"
}
