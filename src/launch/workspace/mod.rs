//! Several commands over one scratch folder. Each is an ordinary run, and between them no process is left.

mod folder;
mod pauses;

pub(super) use pauses::Pauses;

use super::input::Stdin;
use super::watch::Handles;
use super::{Outcome, Sandbox, Way, spawn};
use crate::child::{self, Lifetime, scratch};
use crate::error::{Context, Result};
use crate::job::{Job, Program};
use crate::plan::{Plan, c_string};
use crate::policy::limits::Limit;
use crate::sys::identity::with_file_ids;
use crate::sys::process::{Child, Ids, pidfd_open};
use folder::Folder;
use std::cell::Cell;
use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A private folder that lasts from one command to the next, until it is closed or dropped, or this process dies.
///
/// Each command has fresh processes and its own ceilings, except for `disk`, which bounds all that the folder holds.
/// Commands take turns; every other method can be called from another thread while one runs.
///
/// ```
/// use qharden::{Job, Policy, Sandbox};
///
/// let workspace = Sandbox::new(&Policy::load("python")?)?.workspace()?;
/// workspace.put("in.txt", "b\na\n")?;
/// workspace.run(&Job::command("sort").args(["in.txt", "-o", "out.txt"]))?;
/// assert_eq!(workspace.get("out.txt")?, b"a\nb\n");
/// # Ok::<(), qharden::Error>(())
/// ```
pub struct Workspace {
    sandbox: Sandbox,
    plan: Plan,
    /// As programs see it.
    path: PathBuf,
    pauses: Pauses,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    folder: Option<Arc<OwnedFd>>,
    /// The mount for the next command.
    mount: Option<Arc<OwnedFd>>,
    _on_host: Option<OnHost>,
}

/// Where there is no private root. Dropping it removes the folder, and the janitor does if this process dies first.
struct OnHost {
    path: CString,
    owner: Ids,
    _janitor: Child,
}

impl Drop for OnHost {
    fn drop(&mut self) {
        let _ = with_file_ids(self.owner, || scratch::remove_tree(&self.path));
    }
}

/// One command's view of its workspace.
pub(super) struct Session<'a> {
    path: &'a Path,
    pub(super) pauses: &'a Pauses,
    folder: Option<Arc<OwnedFd>>,
    mount: Option<Arc<OwnedFd>>,
    /// The folder and the next mount, as the command has left them.
    left: Cell<[Option<OwnedFd>; 2]>,
}

impl Session<'_> {
    pub(super) fn scratch(&self) -> (&Path, Lifetime<'_>) {
        let mount = self.mount.as_ref().map(|mount| mount.as_fd());
        (self.path, self.folder.as_ref().map_or(Lifetime::Begins, |_| Lifetime::Continues(mount)))
    }

    pub(super) fn folder(&self) -> Result<Option<OwnedFd>> {
        self.folder.as_ref().map(|folder| folder.try_clone()).transpose().cannot("open the workspace")
    }

    pub(super) fn inherit(&self, handles: &mut Handles) {
        self.left.set([handles.scratch.take(), handles.next_scratch.take()]);
    }
}

impl Sandbox {
    /// Opens an empty [`Workspace`] under this policy.
    pub fn workspace(&self) -> Result<Workspace> {
        let sandbox = self.clone().settled()?;
        let mut plan = sandbox.plan().clone();
        plan.compile.iter_mut().for_each(|step| step.limits.set(Limit::Disk, plan.run.limits[Limit::Disk]));
        let path = spawn::scratch_path(&plan)?;
        let guard = |path: CString| {
            let myself = pidfd_open(std::process::id() as i32).cannot("open a pidfd")?;
            let janitor =
                child::spawn_janitor(&path, plan.host.is_root.then_some(plan.outer_user), myself.as_fd());
            Ok(OnHost { _janitor: janitor.cannot("start a process")?, path, owner: plan.outer_user })
        };
        let on_host = plan.root.is_none().then(|| c_string(&path).and_then(guard)).transpose()?;
        let kept = Mutex::new(Kept { _on_host: on_host, ..Kept::default() });
        let workspace = Workspace { sandbox, plan, path, pauses: Pauses::new()?, kept };
        workspace.run(&Job::nothing()?).map(|_| workspace)
    }
}

impl Workspace {
    /// Runs a job in the folder. Its script and its files replace any of the same name, and stay.
    pub fn run(&self, job: &Job) -> Result<Outcome> {
        let _running = self.pauses.begin()?;
        job.placed()?;
        // The run that makes the folder finds none.
        let _ = self.with_folder(|folder| {
            folder.open_up(&self.path);
            Ok(())
        });
        job.files.iter().try_for_each(|(name, content)| self.put(name, content))?;
        // A script that makes room must itself find some.
        if let Program::Script { name, content } = &job.program {
            self.with_folder(|folder| folder.put(name.as_ref(), content))?;
        }
        if !matches!(job.program, Program::Probe(_)) {
            self.with_folder(|folder| folder.require_bounds())?;
        }
        let mut stdin = Stdin::new(&job.input, false).cannot("prepare the program's stdin")?;
        let (folder, mount) =
            Some(self.kept()).map(|kept| (kept.folder.clone(), kept.mount.clone())).unwrap_or_default();
        let session =
            Session { path: &self.path, pauses: &self.pauses, folder, mount, left: Cell::default() };
        let closing = Some(self.pauses.closing.as_fd());
        let outcome = self.sandbox.launch(&self.plan, job, &mut stdin, closing, Way::InWorkspace(&session));
        let ([folder, mount], mut kept) = (session.left.take().map(|left| left.map(Arc::new)), self.kept());
        (kept.folder, kept.mount) = (kept.folder.take().or(folder), mount.or(kept.mount.take()));
        outcome
    }

    /// Writes a file, and the folders above it. `name` is a relative path without `..`.
    pub fn put(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let (name, content) = (name.as_ref(), content.as_ref());
        self.with_folder(|folder| {
            self.pauses.knowing(|is_running| (!is_running).then(|| folder.open_up(&self.path)));
            folder.require_room(name, content.len() as u64).and_then(|()| folder.put(name, content))
        })
    }

    /// Reads a regular file. A link is followed only if it is relative and stays inside.
    pub fn get(&self, name: impl AsRef<Path>) -> Result<Vec<u8>> {
        self.with_folder(|folder| folder.get(name.as_ref()))
    }

    /// Removes a file, a link or a folder. While a command runs, the folder must be empty.
    pub fn remove(&self, name: impl AsRef<Path>) -> Result<()> {
        self.with_folder(|folder| self.pauses.knowing(|is_running| folder.remove(name.as_ref(), is_running)))
    }

    /// Stops the running command, if there is one, and its clock. Until [`Workspace::resume`], none can start.
    pub fn pause(&self) -> Result<()> {
        self.pauses.pause()
    }

    /// Ends a pause.
    pub fn resume(&self) -> Result<()> {
        self.pauses.resume()
    }

    /// Ends the running command, if there is one, and frees the folder. Dropping the workspace does the same.
    pub fn close(&self) {
        self.pauses.close();
        *self.kept() = Kept::default();
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with_folder<T>(&self, action: impl FnOnce(Folder) -> Result<T>) -> Result<T> {
        let kept = self.kept();
        action(Folder { top: kept.folder.as_ref().ok_or_else(pauses::closed)?.as_fd(), plan: &self.plan })
    }
}

impl std::fmt::Debug for Workspace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Workspace").field("profile", &self.plan.policy.name()).finish_non_exhaustive()
    }
}
