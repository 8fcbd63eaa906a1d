//! From the script or command on the command line to a job and its profile.

use qharden_policy::Access;
use qharden_policy::error::{Error, ErrorKind, Result};
use qharden_policy::job::{Job, Program};
use qharden_policy::plan::Plan;
use qharden_policy::plan::interpreter::without_climbing;
use qharden_policy::profile::builtin;
use qharden_policy::text::quoted;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Only the whole command line shows whether `--` came before its last `count` words.
pub(super) fn follows_dashes(words: &[OsString], count: usize) -> bool {
    words.iter().rev().nth(count).is_some_and(|word| word == "--")
}

/// Also returns the program's path, if it is one of the host's files that is run where it lies.
pub(super) fn job_for(name: &OsStr, is_command: bool) -> Result<(Job, Option<PathBuf>)> {
    let is_path = if is_command { name.as_bytes().contains(&b'/') } else { is_elf(Path::new(name)) };
    let host_program = is_path.then(|| std::path::absolute(name).ok()).flatten();
    let host_program = host_program.as_deref().map(without_climbing);
    let job = match &host_program {
        Some(path) => Job::command(path),
        None if is_command => Job::command(name),
        None => Job::script_file(name).map_err(|error| suggest_command(error, name))?,
    };
    Ok((job, host_program.filter(|path| path.is_file())))
}

/// Naming a program on the command line grants that one file, unless the profile speaks of it.
pub(super) fn access_for_named_program(path: &Path, plan: &Plan) -> Option<Access> {
    let real = path.canonicalize().ok()?;
    let is_executable = plan.view.covering(&real).is_some_and(|(_, visible)| visible.executable);
    let mut from_profile = plan.policy.grants.iter().filter(|(_, origin)| origin.is_some());
    if !is_executable
        && !from_profile
            .any(|(grant, _)| grant.path.canonicalize().is_ok_and(|granted| real.starts_with(granted)))
    {
        return Some(Access::Execute);
    }
    // The links that lead to it may still be missing.
    (!plan.view.shows(path)).then_some(Access::Read)
}

fn is_elf(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file()
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"\x7fELF"
}

fn suggest_command(error: Error, name: &OsStr) -> Error {
    let is_program = !name.as_bytes().contains(&b'/') && Path::new("/usr/bin").join(name).is_file();
    match error.kind() {
        ErrorKind::NotFound if is_program => {
            Error::new(error.kind(), format!("{error}; to run a command, put `--` before it"))
        }
        _ => error,
    }
}

pub(super) fn profile_for(job: &Job, has_interpreter: bool) -> Result<&'static str> {
    let Program::Script { name, content } = &job.program else {
        return Ok("default");
    };
    let chosen = builtin::for_script(Path::new(name), content);
    chosen.or(has_interpreter.then_some("default")).ok_or_else(|| {
        Error::input(format!(
            "cannot tell the language of {} from its extension or a #! line; choose a profile with -p \
             (see `qharden profile list`)",
            quoted(name)
        ))
    })
}
