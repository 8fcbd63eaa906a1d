//! Asks pip or npm for its effective settings. This alone runs on the host, where their files are.

use super::settings::Setting;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use qharden_policy::error::{Context, Error, Result};
use qharden_policy::host::environments::{Environment, store};
use qharden_policy::plan::interpreter;
use qharden_policy::profile::secrets::holds_a_home;
use qharden_policy::text::quoted;
use serde::Deserialize;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

#[derive(Deserialize)]
pub(super) struct Answer {
    pub(super) settings: Vec<Setting>,
    /// The folder that npm takes for the project's, which for a member of a workspace is a higher one.
    pub(super) root: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply {
    Answered(Answer),
    Failed(String),
}

/// Of these, only the build's own pip can say whether it is new enough to have them.
const RECENT_IN_PIP: [&str; 4] = ["all-releases", "build-constraint", "only-final", "uploaded-prior-to"];

pub(super) fn ask_pip(built: &Environment, interrupt: BorrowedFd) -> Result<Answer> {
    let python = outside_the_project(built, &built.base, "python3")?;
    let own = built.base.canonicalize().unwrap_or_else(|_| built.base.clone());
    let venv = built.base.ancestors().nth(2).filter(|prefix| prefix.join("pyvenv.cfg").is_file());
    let mut command = Command::new(&python);
    command.args(["-I", "-S", "-B", "-c", include_str!("ask_pip.py")]);
    command.arg(std::env::current_dir().cannot("find the working folder")?);
    command.arg(venv.or(own.ancestors().nth(2)).unwrap_or(Path::new("/")));
    let mut answer = ask("pip", command, interrupt)?;
    for setting in &mut answer.settings {
        setting.is_known &= python == own || !RECENT_IN_PIP.contains(&setting.name.as_str());
    }
    Ok(answer)
}

pub(super) fn ask_npm(built: &Environment, interrupt: BorrowedFd) -> Result<Answer> {
    let beside = Some(built.base.with_file_name("npm")).filter(|npm| npm.is_file());
    let npm = outside_the_project(built, beside.as_deref().unwrap_or(Path::new("npm")), "npm")?;
    let mut command = Command::new(outside_the_project(built, &built.base, "node")?);
    // Through these, node would load other code first.
    command.env_remove("NODE_OPTIONS").env_remove("NODE_PATH");
    command.args(["-e", include_str!("ask_npm.cjs"), "--"]);
    command
        .args([npm.ancestors().nth(2), built.source.parent()].map(|folder| folder.unwrap_or(Path::new("/"))));
    ask("npm", command, interrupt)
}

/// The real path of `program`. One that came with the project runs only in a sandbox, so the system's stands in for it.
fn outside_the_project(built: &Environment, program: &Path, name: &str) -> Result<PathBuf> {
    let real = |program: &Path| {
        let path = interpreter::locate(program, None)?;
        path.canonicalize().map_err(|cause| super::unreadable(&path, cause))
    };
    let own = real(program)?;
    if !may_be_the_projects(&own, built)? {
        return Ok(own);
    }
    real(Path::new(name)).map_err(|_| {
        Error::input(format!(
            "{} lies beside the project or in an environment, so it is not run outside a sandbox to ask for its settings; install the \
             system's {name}, or name an --interpreter outside the project",
            quoted(&own)
        ))
    })
}

/// Where a project ends is not known, so it is taken to be any folder that holds both the file and the place of work.
/// Only `/`, a home and a folder such as /tmp hold unrelated things.
fn may_be_the_projects(file: &Path, built: &Environment) -> Result<bool> {
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    let is_for_anything = |folder: &Path| {
        let is_sticky = folder.metadata().is_ok_and(|found| found.mode() & libc::S_ISVTX != 0);
        folder.parent().is_none()
            || is_sticky
            || (holds_a_home(folder, home.as_ref()) && !folder.join(".git").exists())
    };
    let places = [built.source.clone(), std::env::current_dir().cannot("find the working folder")?];
    let mut shared =
        places.iter().filter_map(|place| place.ancestors().find(|folder| file.starts_with(folder)));
    let is_installed = store()?.canonicalize().is_ok_and(|store| file.starts_with(store));
    Ok(is_installed || shared.any(|folder| !is_for_anything(folder)))
}

fn ask(client: &str, mut command: Command, interrupt: BorrowedFd) -> Result<Answer> {
    let doing = format!("ask {client} for its settings with {}", quoted(command.get_program()));
    // What it says on stderr may quote a password.
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().cannot(&doing)?;
    let ends = child.stdout.iter().map(AsFd::as_fd).chain([interrupt]);
    let mut watched = Vec::from_iter(ends.map(|end| PollFd::new(end, PollFlags::POLLIN)));
    while poll(&mut watched, PollTimeout::NONE) == Err(Errno::EINTR) {}
    if qharden_core::sys::fd::is_readable(interrupt) {
        let _ = child.kill();
    }
    let output = child.wait_with_output().cannot(&doing)?;
    match serde_json::from_slice(&output.stdout) {
        Ok(Reply::Answered(answer)) => Ok(answer),
        Ok(Reply::Failed(cause)) => Err(Error::input(format!("cannot {doing}: {cause}"))),
        Err(_) => Err(Error::host(format!(
            "cannot {doing}: it gave no answer ({}); name an --interpreter that has a recent {client}",
            output.status
        ))),
    }
}
