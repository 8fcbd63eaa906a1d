//! `qharden profile`.

use super::{EXIT_NEGATIVE, EXIT_USAGE, print, say};
use crate::error::Result;
use crate::policy::Policy;
use crate::profile::{self, builtin, rules::GROUPS, show};
use crate::text::printable;
use std::path::PathBuf;

#[derive(Debug, clap::Subcommand)]
pub(super) enum Command {
    /// List the built-in profiles and your own
    List {
        /// List the syscall groups instead
        #[arg(long)]
        groups: bool,
    },
    /// Print a profile with inheritance and groups expanded
    Show {
        /// A built-in profile, a name in your config folder, or a file
        profile: PathBuf,
        /// Print JSON, with the same keys
        #[arg(long)]
        json: bool,
    },
    /// Check profiles without running anything; exits with 1 if one is wrong
    Check {
        /// Built-in profiles, names in your config folder, or files
        #[arg(required = true, value_name = "PROFILE")]
        profiles: Vec<PathBuf>,
    },
}

pub(super) fn main(command: &Command) -> Result<u8> {
    match command {
        Command::List { groups: false } => print(&profiles())?,
        Command::List { groups: true } => print(&groups())?,
        Command::Show { profile, json: true } => print(&show::to_json(&Policy::load(profile)?))?,
        Command::Show { profile, json: false } => print(&Policy::load(profile)?.to_toml())?,
        Command::Check { profiles } => return check(profiles),
    }
    Ok(0)
}

fn profiles() -> String {
    let users = profile::user_profiles();
    let line = |name: &str, description: &str| {
        printable(&format!("{name:<15} {description}").replace('\n', " ")) + "\n"
    };
    let described = |name: &str| match Policy::load(name) {
        Ok(policy) => line(name, &policy.description.unwrap_or_default()),
        Err(error) => line(name, &format!("(broken: {error})")),
    };
    let users =
        users.iter().map(|name| match builtin::names().any(|known| known.eq_ignore_ascii_case(name)) {
            true => line(name, "(yours, hidden by the built-in one; rename it)"),
            false => described(name),
        });
    builtin::names().map(described).chain(users).collect()
}

fn groups() -> String {
    let describe = |(name, group): (&String, &profile::rules::Group)| {
        let marked = |(call, rule): &(&str, crate::policy::syscalls::Rule)| {
            format!("{call}{}", if rule.conditions.is_empty() { "" } else { "(some arguments)" })
        };
        format!(
            "{name}: {}\n    {}\n",
            group.reason,
            group.rules.iter().map(marked).collect::<Vec<_>>().join(" ")
        )
    };
    GROUPS.iter().map(describe).collect()
}

fn check(profiles: &[PathBuf]) -> Result<u8> {
    let mut exit_code = 0;
    for reference in profiles {
        match Policy::load(reference).and_then(|policy| crate::plan::check(&policy)) {
            Ok(()) => print(&printable(&format!("{}: ok\n", reference.display())))?,
            Err(error) => {
                say(&error);
                exit_code =
                    exit_code.max(if profile::exists(reference) { EXIT_NEGATIVE } else { EXIT_USAGE });
            }
        }
    }
    Ok(exit_code)
}
