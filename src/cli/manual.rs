//! `qharden completions` and `qharden man`, both made from the command line's own description.

use super::{Command, print};
use clap::CommandFactory;
use qharden_policy::error::{Error, Result, describe};
use qharden_policy::text::quoted;
use std::path::Path;

pub(super) fn completions(shell: clap_complete::Shell) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "qharden", &mut script);
    print(&String::from_utf8_lossy(&script)).map(|()| 0)
}

pub(super) fn pages(folder: &Path) -> Result<u8> {
    let written =
        std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Command::command(), folder));
    written
        .map(|()| 0)
        .map_err(|cause| Error::input(format!("cannot write to {}: {}", quoted(folder), describe(cause))))
}
