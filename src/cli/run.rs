//! `qharden run`.

use super::destination::Destination;
use super::interrupt::Interrupt;
use super::options::Overrides;
use super::say;
use crate::error::{Error, ErrorKind, Result};
use crate::job::{Job, Program};
use crate::launch::{Outcome, Sandbox};
use crate::plan::Plan;
use crate::policy::{Access, Policy, Posture};
use crate::profile::builtin;
use crate::report::{Report, Status};
use crate::text::quoted;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "qharden run [OPTIONS] SCRIPT [ARG]...\n       qharden run [OPTIONS] -- COMMAND [ARG]...",
    args_override_self = true,
    after_help = "Examples:
  qharden run solution.py
  qharden run --memory 1GiB --ro data --report report.json train.py \"$PWD/data\"
  qharden run -- sort -n < numbers.txt

Exit codes: the program's own; 128+N for signal N; 124 a limit stopped it; 125 qharden's own error;
126 not executable; 127 not found."
)]
pub(super) struct Args {
    /// A built-in profile, a name in your config folder, or a file [default: by the script's extension or #! line]
    #[arg(short, long)]
    profile: Option<PathBuf>,
    /// Write the JSON report here (- for stdout)
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// The script, or after `--` the command, and then its arguments
    #[arg(value_name = "SCRIPT", required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

/// `words` is the whole command line, which alone shows whether `--` came before the program.
pub(super) fn main(args: &Args, words: &[OsString]) -> Result<u8> {
    let is_command = words.iter().rev().nth(args.program.len()).is_some_and(|word| word == "--");
    let destination = args.report.as_deref().map(Destination::open).transpose()?;
    let (mut policy, mut interrupt) = (None, None);
    let ran = prepare(args, is_command, &mut policy).and_then(|(sandbox, job)| {
        let interrupt = interrupt.insert(Interrupt::catch()?);
        if destination.is_none() {
            sandbox.plan().forgo_digest();
        }
        let outcome = sandbox.run_until(&job, Some(interrupt.descriptor()))?;
        tell(&outcome, &sandbox, &job);
        // The process is about to exit, which frees it faster.
        std::mem::forget(sandbox);
        Ok(outcome.report)
    });
    let (report, exit_code) = match ran {
        Ok(report) => (report.clone(), report.process_exit_code()),
        Err(error) => {
            say(&error);
            (Report::of_error(&error, policy.as_ref()), error.kind().exit_code())
        }
    };
    let written = destination.map(|destination| destination.write(&(report.to_json() + "\n")));
    interrupt.inspect(Interrupt::honour);
    std::mem::forget(policy);
    written.transpose().map(|_| exit_code)
}

/// Leaves the policy in `loaded`, for the report of a later error.
fn prepare(args: &Args, is_command: bool, loaded: &mut Option<Policy>) -> Result<(Sandbox, Job)> {
    let (first, rest) = args.program.split_first().expect("clap requires one");
    let named = args.profile.as_ref().map(Policy::load).transpose()?;
    let is_binary = !is_command && is_elf(Path::new(first));
    let host_program =
        (is_binary || is_command && first.as_bytes().contains(&b'/')).then(|| std::path::absolute(first));
    let host_program = host_program.and_then(Result::ok);
    let job = match &host_program {
        Some(path) => Job::command(path),
        None if is_command => Job::command(first),
        None => Job::script_file(first).map_err(|error| suggest_command(error, first))?,
    };
    let policy = loaded.insert(named.map_or_else(|| Policy::load(profile_for(&job, args)?), Ok)?);
    args.overrides.apply(policy)?;
    if policy.posture != Posture::Hardened
        && policy.grants.iter().any(|(grant, origin)| origin.is_none() && grant.access == Access::Read)
    {
        say(format!("--ro protects nothing in the {} posture", policy.posture.name()));
    }

    let mut sandbox = Sandbox::new(policy)?;
    if let Some(path) = host_program.filter(|path| path.is_file())
        && let Some(access) = access_for_named_program(&path, sandbox.plan())
    {
        sandbox = Sandbox::new(policy.grant(&path, access)?)?;
    }
    Ok((sandbox, job.args(rest).relay_stdio()))
}

/// Naming a program on the command line grants that one file, unless the profile speaks of it.
fn access_for_named_program(path: &Path, plan: &Plan) -> Option<Access> {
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

fn profile_for(job: &Job, args: &Args) -> Result<&'static str> {
    let Program::Script { name, content } = &job.program else {
        return Ok("default");
    };
    let chosen = builtin::for_script(Path::new(name), content);
    chosen.or(args.overrides.names_interpreter().then_some("default")).ok_or_else(|| {
        Error::input(format!(
            "cannot tell the language of {} from its extension or a #! line; choose a profile with -p \
             (see `qharden profile list`)",
            quoted(name)
        ))
    })
}

/// At most one line about the run, and one about what it was not protected by.
fn tell(outcome: &Outcome, sandbox: &Sandbox, job: &Job) {
    let (plan, report) = (sandbox.plan(), &outcome.report);
    let is_hardened = plan.policy.posture == Posture::Hardened;
    let is_hidden = |path: &&Path| path.exists() && (path.is_relative() || !plan.view.shows(path));
    let is_private = |path: &Path| ["/dev", "/proc"].iter().any(|folder| path.starts_with(folder));
    let mut files = job.args.iter().map(Path::new).filter(|path| path.is_file() && !is_private(path));
    let hint = files.find(is_hidden).filter(|_| report.status == Status::Failed && is_hardened).map(|path| {
        format!("the program cannot see {}; grant it with --ro and pass its absolute path", quoted(path))
    });
    // An explicit posture is the user's own choice; a gap in the hardened one is news.
    let weaker = (is_hardened && report.status != Status::Ok && !plan.weaker.is_empty())
        .then(|| format!("weaker on this host: {}", plan.weaker.join("; ")));
    let is_misplaced =
        report.limit.as_ref().is_some_and(|breach| job.args.iter().any(|arg| *arg == *breach.name.flag()));
    let misplaced = if is_misplaced { " (options go before the script)" } else { "" };
    let message = report.message.as_ref().map(|message| format!("{message}{misplaced}"));
    let lines: Vec<String> = message.or(hint).into_iter().chain(weaker).collect();
    if outcome.stderr_ends_mid_line && !lines.is_empty() {
        super::print_to_stderr("\n");
    }
    lines.iter().for_each(say);
}
