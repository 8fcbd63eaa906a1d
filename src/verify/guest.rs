//! qharden as the program inside another sandbox, or inside none: it reads a probe on stdin, carries
//! it out, and reports on stdout.

use qharden_core::probe::machine::{Context, Record, become_probe};
use qharden_core::probe::{Op, Progress};
use qharden_policy::plan::c_string;
use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

/// Asks an ordinary qharden to be the guest.
pub(super) const ARGUMENT: &str = "--internal-probe";
/// A copy of qharden that ends in these bytes is the guest with no arguments, so `{}` is one word.
pub(super) const TRAILER: &[u8; 16] = b"\0qharden-probe\0\0";
const REPORT: &str = "\nqharden-probe: ";

#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    /// To be created and worked in, so that nothing is ever written where the runner happens to start.
    pub(super) folder: PathBuf,
    pub(super) ops: Vec<Op>,
    /// The number of a descriptor that the runner was started with.
    pub(super) inherited: i32,
}

/// The exit code, if this process was started as the guest.
pub(crate) fn serve_if_asked(words: &[OsString]) -> Option<u8> {
    let is_asked = match words {
        [_, argument] => argument == ARGUMENT,
        [name] => has_trailer(Path::new("/proc/self/exe")) || has_trailer(Path::new(name)),
        _ => false,
    };
    is_asked.then(|| serve().map_or(1, |()| 0))
}

fn has_trailer(program: &Path) -> bool {
    let mut end = [0; TRAILER.len()];
    let read = |mut file: File| {
        file.seek(SeekFrom::End(-(end.len() as i64))).and_then(|_| file.read_exact(&mut end))
    };
    File::open(program).and_then(read).is_ok() && end == *TRAILER
}

fn serve() -> io::Result<()> {
    let Assignment { folder, ops, inherited } = serde_json::from_reader(io::stdin().lock())?;
    // Nothing can be created in /proc, so there a probe that needs a folder fails in its set-up.
    let entered = std::fs::create_dir(&folder).and_then(|()| std::env::set_current_dir(&folder));
    entered.or_else(|_| std::env::set_current_dir("/proc"))?;
    let variables = std::env::vars_os().map(|(key, value)| c_string([key, value].join(OsStr::new("="))));
    let environment: Vec<_> = variables.flatten().collect();
    let record = Record::map(None)?;
    report(Progress::Running);
    let (key, before_exec) = ([0; 2], || report(Progress::Execing));
    become_probe(
        &ops,
        Context { record, environment: &environment, key, first_slot: inherited.into(), before_exec },
        report,
    )
}

fn report(progress: Progress) {
    let _ =
        qharden_core::sys::fd::write_all(io::stdout(), format!("{REPORT}{}\n", progress.pack()).as_bytes());
}

/// The last report in a stretch of the guest's output.
pub(super) fn last_report(output: &[u8]) -> Option<Progress> {
    let text = String::from_utf8_lossy(output);
    let complete =
        text.split(REPORT).skip(1).filter_map(|rest| rest.split_once('\n')?.0.trim_end().parse().ok());
    complete.last().map(Progress::unpack)
}
