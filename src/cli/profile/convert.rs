//! `qharden profile import` and `export`.

use super::ForeignOptions;
use crate::cli::destination::{Destination, identity};
use crate::cli::{EXIT_NEGATIVE, say};
use crate::formats::export::{self, Format};
use crate::formats::{self, Converted, Foreign};
use qharden_policy::Policy;
use qharden_policy::error::{Error, Result};
use qharden_policy::profile::source::Source;
use qharden_policy::text::quoted;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub(in crate::cli) struct Import {
    /// A JSON file; its format is told by its content
    file: PathBuf,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    foreign: ForeignOptions,
}

#[derive(Debug, clap::Args)]
pub(in crate::cli) struct Export {
    /// A built-in profile, a name in your config folder, or a file
    profile: PathBuf,
    /// The other tool's format
    #[arg(long, value_enum)]
    format: Format,
    #[command(flatten)]
    output: Output,
    /// Write it even if it allows more than the profile, and add the calls that the other tool's launcher needs
    #[arg(long)]
    allow_looser: bool,
    /// The thread's name in a Firecracker file
    #[arg(long, value_name = "NAME", default_value = "main")]
    thread: String,
}

#[derive(Debug, clap::Args)]
struct Output {
    /// Write to this file, not to stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

impl Output {
    fn write(&self, converted: &Converted, source: Option<&Path>) -> Result<u8> {
        let path = self.output.as_deref().unwrap_or(Path::new("-"));
        let file = identity(path);
        if file.is_some() && file == source.and_then(identity) {
            return Err(Error::input(format!(
                "{} is the file to convert; choose another for -o",
                quoted(path)
            )));
        }
        if file.is_some() && !self.force && path.symlink_metadata().is_ok() {
            return Err(Error::input(format!("{} exists; pass --force to replace it", quoted(path))));
        }
        let destination = Destination::open(path)?;
        if self.force { destination } else { destination.unless_it_exists() }.write(&converted.content)?;
        converted.looser.iter().for_each(|what| say(format!("looser: it allows {what}")));
        converted.notes.iter().for_each(|note| say(format!("not carried over: {note}")));
        Ok(0)
    }
}

pub(super) fn import(args: &Import) -> Result<u8> {
    let source = Source::read(&args.file).map_err(Error::input)?;
    let converted = formats::import::profile(&Foreign::read(&source, &args.foreign.setting())?)?;
    args.output.write(&converted, Some(&args.file))
}

pub(super) fn export(args: &Export) -> Result<u8> {
    let converted =
        export::convert(&Policy::load(&args.profile)?, args.format, &args.thread, args.allow_looser)?;
    if !converted.looser.is_empty() && !args.allow_looser {
        converted.looser.iter().for_each(|what| say(format!("looser: it would allow {what}")));
        say(
            "nothing is written, since the export would allow more than the profile; pass --allow-looser to accept that",
        );
        return Ok(EXIT_NEGATIVE);
    }
    let is_to_stdout = args.output.output.as_deref().is_none_or(|path| identity(path).is_none());
    if args.format == Format::Bpf && is_to_stdout && std::io::stdout().is_terminal() {
        return Err(Error::input(
            "compiled BPF is binary; pass -o FILE, or read it with `profile show --bpf`",
        ));
    }
    args.output.write(&converted, qharden_policy::profile::file_of(&args.profile).as_deref())
}
