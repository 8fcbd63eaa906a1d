//! `qharden doctor`.

use super::{EXIT_NEGATIVE, options, print};
use crate::doctor::{self, Diagnosis};
use qharden_policy::error::Result;
use qharden_policy::text::{escape_json, printable};
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
#[command(after_help = "Exit codes: 0 programs can run here; 1 nothing can.")]
pub(super) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the AppArmor profile that Ubuntu needs, and nothing else
    #[arg(long, conflicts_with = "json")]
    apparmor: bool,
    /// Check this cgroup [default: $QHARDEN_CGROUP, or your own]
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
}

pub(super) fn main(args: &Args) -> Result<u8> {
    if args.apparmor {
        return print(include_str!("../../contrib/apparmor/qharden")).map(|()| 0);
    }
    let diagnosis = doctor::examine(args.cgroup.clone().or_else(options::named_cgroup))?;
    match args.json {
        true => print(&(escape_json(&serde_json::json!(diagnosis).to_string()) + "\n"))?,
        false => print(&printable(&render(&diagnosis)))?,
    }
    Ok(if diagnosis.posture.is_some() { 0 } else { EXIT_NEGATIVE })
}

fn render(diagnosis: &Diagnosis) -> String {
    let mut text = format!("Linux {} on {}\n", diagnosis.kernel, std::env::consts::ARCH);
    for check in &diagnosis.checks {
        text += &format!("  {:<4}{:<12}{}\n", if check.ok { "ok" } else { "no" }, check.name, check.detail);
        text.extend(check.fix.iter().map(|fix| format!("{:18}fix: {fix}\n", "")));
    }
    text += &match (diagnosis.posture, &diagnosis.error) {
        (Some(posture), _) => format!("\nThe posture here is `{}`.\n", posture.name()),
        (None, error) => format!("\nNothing can run here: {}\n", error.as_deref().unwrap_or_default()),
    };
    text.extend(diagnosis.weaker.iter().map(|gap| format!("  weaker: {gap}\n")));
    text
}
