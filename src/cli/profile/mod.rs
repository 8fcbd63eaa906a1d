//! `qharden profile`.

mod check;
mod convert;
mod diff;
mod list;
mod show;
mod surface;
mod upgrade;

use super::{examples, print};
use crate::formats::Setting;
use qharden_policy::error::Result;
use qharden_policy::span::Span;
use qharden_policy::text::escape_json;
use serde_json::{Value, json};

#[derive(Debug, clap::Subcommand)]
pub(super) enum Command {
    /// List the built-in profiles and your own
    List {
        /// List the syscall groups instead
        #[arg(long)]
        groups: bool,
    },
    /// Print a profile with inheritance and groups expanded, or ask what it allows
    #[command(after_help = examples::SHOW)]
    Show(show::Args),
    /// Look for mistakes in profiles, without running anything; exits with 1 on an error or a warning
    #[command(after_help = examples::CHECK)]
    Check(check::Args),
    /// Compare what two policies allow; exits with 1 if NEW allows more
    #[command(after_help = examples::DIFF)]
    Diff(diff::Args),
    /// Show which kernel surfaces each policy leaves reachable, and by which line
    #[command(after_help = examples::SURFACE)]
    Surface(surface::Args),
    /// Move a profile's file to version 2, and print what that closes
    #[command(after_help = examples::UPGRADE)]
    Upgrade {
        /// The file, which is changed in place
        file: std::path::PathBuf,
    },
    /// Make a profile from the seccomp JSON of Docker, Podman, an OCI runtime or Firecracker
    #[command(after_help = examples::IMPORT)]
    Import(convert::Import),
    /// Write a profile in another tool's format
    #[command(after_help = examples::EXPORT)]
    Export(convert::Export),
    /// Print the JSON Schema of profiles, for an editor
    Schema,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "For another tool's file")]
struct ForeignOptions {
    /// Take this capability to be held, where a Docker or Podman rule depends on one
    #[arg(long = "cap", value_name = "NAME", value_delimiter = ',', value_parser = capability)]
    capabilities: Vec<String>,
    /// Take this thread's filter from a Firecracker file
    #[arg(long, value_name = "NAME")]
    thread: Option<String>,
}

const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE \
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE \
    SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL \
    SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";

fn capability(text: &str) -> Result<String, String> {
    let (upper, known) = (text.trim().to_uppercase(), || CAPABILITIES.split_whitespace());
    let name = upper.trim_start_matches("CAP_");
    match known().any(|known| known == name) {
        true => Ok(format!("CAP_{name}")),
        false => Err(format!(
            "no such capability{}",
            qharden_policy::text::suggest(name, known(), "see capabilities(7)")
        )),
    }
}

impl ForeignOptions {
    fn setting(&self) -> Setting {
        Setting { capabilities: self.capabilities.clone(), thread: self.thread.clone() }
    }
}

pub(super) fn main(command: &Command) -> Result<u8> {
    match command {
        Command::List { groups: false } => print(&list::profiles()).map(|()| 0),
        Command::List { groups: true } => print(&list::groups()).map(|()| 0),
        Command::Show(args) => show::main(args),
        Command::Check(args) => check::main(args),
        Command::Diff(args) => diff::main(args),
        Command::Surface(args) => surface::main(args),
        Command::Upgrade { file } => upgrade::main(file),
        Command::Import(args) => convert::import(args),
        Command::Export(args) => convert::export(args),
        Command::Schema => print(&qharden_policy::profile::schema::json()).map(|()| 0),
    }
}

fn print_json(value: &Value) -> Result<()> {
    print(&escape_json(&format!("{value:#}\n")))
}

fn place_json(place: Option<&Span>) -> Value {
    place.map_or(Value::Null, |place| {
        let (line, column) = place.line_and_column();
        json!({ "file": &*place.file, "line": line, "column": column })
    })
}

/// A user's text can neither steer the terminal nor pass for a line of ours.
fn one_line(text: impl std::fmt::Display) -> String {
    qharden_policy::text::printable(&text.to_string()).replace('\n', "\\n")
}
