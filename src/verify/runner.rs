//! Runs a probe through a command of the user's, or through none.

use super::guest::{self, Assignment};
use super::harness::Harness;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use qharden_core::probe::{Op, Progress};
use qharden_core::sys;
use qharden_core::sys::folder;
use qharden_policy::error::{Context, Error, Result};
use qharden_policy::plan::c_string;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

/// Longer than any probe takes by itself.
const PATIENCE_NS: u64 = 180_000_000_000;
const KEPT_OUTPUT: usize = 4096;

pub(super) struct Runner {
    /// For `sh -c`. None runs the guest directly.
    line: Option<String>,
    /// The guest's program, open for a sandbox that cannot see its path.
    _program: Option<OwnedFd>,
}

#[derive(Debug)]
pub(super) struct Visit {
    pub(super) progress: Progress,
    pub(super) succeeded: bool,
    /// The end of what was said on stderr.
    pub(super) complaint: String,
}

impl Runner {
    pub(super) fn unconfined() -> Self {
        Self { line: None, _program: None }
    }

    /// Finds a spelling of `{}` with which the guest starts inside `command`.
    pub(super) fn new(command: &str, harness: &Harness) -> Result<Self> {
        if !command.contains("{}") {
            return Err(Error::input("--runner needs `{}` where the program to run goes"));
        }
        let path = harness.folder.join("probe");
        let open = || -> io::Result<OwnedFd> {
            fs::write(&path, [fs::read("/proc/self/exe")?.as_slice(), guest::TRAILER].concat())?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
            Ok(nix::unistd::dup(File::open(&path)?)?)
        };
        let program = open().cannot("copy qharden for the runner")?;
        let text = path.to_string_lossy();
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
        let by_path = if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', "'\\''")) };
        let mut complaints = Vec::new();
        for spelling in [by_path, format!("/proc/self/fd/{}", program.as_raw_fd())] {
            let trial = Self { line: Some(command.replace("{}", &spelling)), _program: None };
            match trial.visit(&[], harness).cannot("start the runner")? {
                Visit { progress: Progress::Finished, .. } => {
                    return Ok(Self { _program: Some(program), ..trial });
                }
                Visit { complaint, .. } => complaints.push(complaint),
            }
        }
        Err(Error::host(format!(
            "the runner did not start the probe; it must be able to execute `{{}}`, a static program, and pass \
             stdin and stdout through. It said: {}",
            complaints[0]
        )))
    }

    pub(super) fn visit(&self, ops: &[Op], harness: &Harness) -> io::Result<Visit> {
        let folder = Path::new("/tmp").join(format!("qharden-probe-{:016x}", sys::random()?));
        let mut command = Command::new(if self.line.is_some() { "/bin/sh" } else { "/proc/self/exe" });
        command.args(self.line.as_deref().map_or(vec![guest::ARGUMENT], |line| vec!["-c", line]));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        sys::signals::unblock_in(&mut command);
        let assignment = serde_json::to_vec(&Assignment {
            folder: folder.clone(),
            ops: ops.to_vec(),
            inherited: harness.inherited.as_raw_fd(),
        })?;
        let mut child = command.spawn()?;
        // A runner that does not read it shows as a probe that never started.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(&assignment));

        let streams = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
        let heard = sys::process::pidfd_open(child.id() as i32)
            .and_then(|pidfd| listen(pidfd.as_fd(), streams, harness.interrupt));
        // The group's leader is not reaped yet, so the number is still that of a group we started.
        let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
        let status = child.wait()?;
        let _ = c_string(&folder).map(|path| folder::remove_tree(&path));
        let (progress, stderr) = heard?;
        let complaint =
            String::from_utf8_lossy(&stderr).lines().last().map_or(status.to_string(), str::to_owned);
        Ok(Visit { progress, succeeded: status.success(), complaint })
    }
}

/// Reads until the command has exited and its pipes are empty. Returns the last report, and stderr.
fn listen(
    pidfd: BorrowedFd,
    mut streams: [Option<OwnedFd>; 2],
    interrupt: BorrowedFd,
) -> nix::Result<(Progress, Vec<u8>)> {
    let (mut progress, mut tails, deadline) =
        (Progress::NotStarted, [Vec::new(), Vec::new()], sys::now() + PATIENCE_NS);
    loop {
        let [stdout, stderr] =
            streams.each_ref().map(|stream| stream.as_ref().map_or(interrupt, AsFd::as_fd));
        let mut watched = [stdout, stderr, interrupt, pidfd].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut watched, 1000u16)?;
        match watched.map(|fd| fd.any() != Some(false)) {
            [_, _, true, _] => return Err(nix::errno::Errno::EINTR),
            _ if sys::now() > deadline => return Err(nix::errno::Errno::ETIMEDOUT),
            [false, false, _, true] => return Ok((progress, std::mem::take(&mut tails[1]))),
            ready => {
                for ((stream, tail), _) in
                    streams.iter_mut().zip(&mut tails).zip(ready).filter(|(_, is_ready)| *is_ready)
                {
                    let mut buffer = [0; 64 << 10];
                    let length =
                        stream.as_ref().map_or(Ok(0), |pipe| nix::unistd::read(pipe, &mut buffer))?;
                    stream.take_if(|_| length == 0);
                    tail.extend_from_slice(&buffer[..length]);
                }
                progress = guest::last_report(&tails[0]).unwrap_or(progress);
                tails.iter_mut().for_each(|tail| drop(tail.drain(..tail.len().saturating_sub(KEPT_OUTPUT))));
            }
        }
    }
}
