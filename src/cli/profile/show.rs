//! `qharden profile show`.

use super::{ForeignOptions, one_line, place_json, print_json};
use crate::cli::{EXIT_NEGATIVE, print};
use crate::review::Subject;
use crate::review::query::{self, Reply};
use qharden_policy::Policy;
use qharden_policy::error::Result;
use qharden_policy::profile::show;
use serde_json::json;
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub(in crate::cli) struct Args {
    /// A built-in profile, a name in your config folder, or a file
    profile: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Say whether this call is allowed, and by which line; `_` is any value. Exits with 1 unless it always is
    #[arg(long, value_name = "NAME(ARG, ...)", group = "question")]
    call: Option<String>,
    /// Say what the program may do with this path, and by which line. Exits with 1 if nothing
    #[arg(long, group = "question")]
    path: Option<PathBuf>,
    /// Say whether the program can reach this host. Exits with 1 if not
    #[arg(long, value_name = "HOST[:PORT]", group = "question")]
    host: Option<String>,
    /// Print the compiled seccomp filter
    #[arg(long, group = "question", conflicts_with = "json")]
    bpf: bool,
    #[command(flatten)]
    foreign: ForeignOptions,
}

pub(super) fn main(args: &Args) -> Result<u8> {
    let subject = || Subject::load(&args.profile, &args.foreign.setting());
    let Reply { verdict, summary, reasons } = match (&args.call, &args.path, &args.host) {
        (Some(call), ..) => query::call(&subject()?, call)?,
        (_, Some(path), _) => query::path(&subject()?, path)?,
        (.., Some(host)) => query::host(&subject()?, host)?,
        _ => return print_whole(args).map(|()| 0),
    };
    if args.json {
        let reasons =
            reasons.iter().map(|(text, place)| json!({ "text": text, "place": place_json(place.as_ref()) }));
        print_json(
            &json!({ "schema": 1, "verdict": verdict, "summary": summary, "reasons": Vec::from_iter(reasons) }),
        )?;
    } else {
        let lines = reasons.iter().map(|(text, place)| match place {
            Some(place) => format!("  {text} {place} ({})", place.excerpt()[1]),
            None => format!("  {text}"),
        });
        print(&String::from_iter([summary].into_iter().chain(lines).map(|line| one_line(line) + "\n")))?;
    }
    Ok(if verdict == "allowed" { 0 } else { EXIT_NEGATIVE })
}

fn print_whole(args: &Args) -> Result<()> {
    let policy = Policy::load(&args.profile)?;
    print(&match (args.bpf, args.json) {
        (true, _) => query::filter(&policy)?,
        (_, true) => show::to_json(&policy),
        _ => policy.to_toml(),
    })
}
