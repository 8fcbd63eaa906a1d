//! `qharden profile diff`.

use super::{ForeignOptions, one_line, print_json};
use crate::cli::{EXIT_NEGATIVE, print};
use crate::review::Subject;
use crate::review::diff::Diff;
use qharden_policy::error::Result;
use qharden_policy::semantics::compare::Difference;
use serde_json::json;
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub(in crate::cli) struct Args {
    /// A profile, or another tool's file
    old: PathBuf,
    /// The one that would replace it
    new: PathBuf,
    /// How to print the difference
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    foreign: ForeignOptions,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// For a comment on a pull request
    #[value(alias = "md")]
    Markdown,
}

pub(super) fn main(args: &Args) -> Result<u8> {
    let [old, new] =
        [&args.old, &args.new].map(|reference| Subject::load(reference, &args.foreign.setting()));
    let diff = Diff::new(&old?, &new?)?;
    let (Difference { looser, tighter, other }, verdict) = (&diff.difference, diff.verdict());
    let meaning = match verdict {
        "equal" => "NEW allows exactly what OLD does",
        "tighter" => "NEW allows less than OLD, and nothing more",
        "looser" => "NEW allows more than OLD",
        _ => "NEW is looser than OLD in some ways, and tighter in others",
    };
    let scope = if diff.is_of_syscalls_alone { " (syscalls alone are compared)" } else { "" };
    let [old, new] = [&args.old, &args.new].map(|path| path.to_string_lossy());
    match if args.json { Format::Json } else { args.format } {
        Format::Text => print(&format!("{verdict}: {meaning}{scope}\n{}", lines(&diff.difference))),
        // Inside the block no line starts with a user's text, so none can end it.
        Format::Markdown => print(&format!(
            "**qharden profile diff: {verdict}.** {meaning}{scope}.\n\n```diff\n# OLD: {}\n# NEW: {}\n{}```\n",
            one_line(old),
            one_line(new),
            lines(&diff.difference)
        )),
        Format::Json => print_json(&json!({
            "schema": 1, "old": old, "new": new, "verdict": verdict, "syscalls_only": diff.is_of_syscalls_alone,
            "looser": looser, "tighter": tighter, "other": other, "silenced": diff.silenced,
        })),
    }?;
    Ok(if looser.is_empty() { 0 } else { EXIT_NEGATIVE })
}

fn lines(difference: &Difference) -> String {
    let looser = difference.looser.iter().map(|gain| {
        format!(
            "+ NEW allows {}{}",
            gain.in_full(),
            gain.danger.map(|why| format!(": {why}")).unwrap_or_default()
        )
    });
    let tighter = difference.tighter.iter().map(|gain| format!("- only OLD allows {}", gain.in_full()));
    let other = difference.other.iter().map(|change| format!("  NEW {change}"));
    looser.chain(tighter).chain(other).map(|line| one_line(line) + "\n").collect()
}
