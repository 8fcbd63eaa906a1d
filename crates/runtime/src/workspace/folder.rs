//! A workspace's folder, as its owner uses it. A command may be changing it at any moment.

use crate::identity::with_file_ids;
use crate::watch::held_by;
use nix::NixPath;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::stat::{Mode, fstatat, mkdirat};
use nix::unistd::{UnlinkatFlags, unlinkat};
use qharden_core::sys::folder::remove_tree_at;
use qharden_policy::error::{Context, Error, ErrorKind, Result, describe};
use qharden_policy::limits::Limit;
use qharden_policy::plan::Plan;
use qharden_policy::text::quoted;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path};

pub(super) struct Folder<'a> {
    pub(super) top: BorrowedFd<'a>,
    pub(super) plan: &'a Plan,
}

impl Folder<'_> {
    /// Root acts as the program's user, so that the program can use the files.
    fn acting<T>(&self, verb: &str, name: &Path, action: impl FnOnce() -> io::Result<T>) -> Result<T> {
        let is_inside = name.file_name().is_some()
            && name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let result = match is_inside {
            false => Err(io::Error::other("a name is a relative path without `..`")),
            true if self.plan.host.is_root => with_file_ids(self.plan.outer_user, action),
            true => action(),
        };
        result.map_err(|cause| {
            let kind =
                if cause.kind() == io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Input };
            let cause = match cause.raw_os_error() {
                Some(libc::EXDEV) => "a link leads out of the workspace, or is absolute".to_owned(),
                Some(libc::ENOSPC) => "the workspace is full; remove files, or raise limits.disk".to_owned(),
                _ => describe(cause),
            };
            Error::new(kind, format!("cannot {verb} {}: {cause}", quoted(name)))
        })
    }

    fn open(&self, path: &Path, flags: OFlag, mode: Mode) -> nix::Result<OwnedFd> {
        let resolve =
            ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_MAGICLINKS | ResolveFlag::RESOLVE_NO_XDEV;
        let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC).mode(mode).resolve(resolve);
        // The kernel gives up on a link with `..` if anything is renamed meanwhile.
        let mut tries = (0..100).map(|_| openat2(self.top, &Path::new(".").join(path), how));
        tries.find(|opened| !matches!(opened, Err(Errno::EAGAIN))).unwrap_or(Err(Errno::EAGAIN))
    }

    fn parent<'p>(&self, name: &'p Path) -> nix::Result<(OwnedFd, &'p OsStr)> {
        let (folder, last) = name.parent().zip(name.file_name()).ok_or(Errno::EINVAL)?;
        Ok((self.open(folder, OFlag::O_PATH | OFlag::O_DIRECTORY, Mode::empty())?, last))
    }

    /// On the host, a folder that a command has left closed could not be measured. No command may be running.
    pub(super) fn open_up(&self, top: &Path) {
        fn open_up(path: &Path) -> io::Result<()> {
            let about = path.symlink_metadata()?;
            if !about.is_dir() {
                return Ok(());
            }
            if about.mode() & 0o500 != 0o500 {
                fs::set_permissions(path, Permissions::from_mode(about.mode() | 0o500))?;
            }
            path.read_dir()?.try_for_each(|entry| open_up(&entry?.path()))
        }
        if self.plan.root.is_none()
            && !self.plan.host.is_root
            && !held_by(self.top, self.plan).is_ok_and(|held| held < u64::MAX)
        {
            // What stays closed is refused by `require_bounds`.
            let _ = open_up(top);
        }
    }

    /// Returns what it holds. A private folder has its own size. On the host, each command could add what it writes before it is stopped.
    pub(super) fn require_bounds(&self) -> Result<u64> {
        // A running command can move a folder from under one walk.
        let mut walks = (0..30).map(|_| held_by(self.top, self.plan));
        let held = walks.find(|held| *held != Ok(u64::MAX)).unwrap_or(Ok(u64::MAX));
        let cause = match held.cannot("measure the workspace")? {
            held if self.plan.root.is_some() => return Ok(held),
            u64::MAX => {
                "has a folder that is closed, or more than 64 deep, so limits.disk cannot be kept".to_owned()
            }
            held if held > self.plan.run.backstops.scratch_bytes => {
                format!("holds {}, far past limits.disk", Limit::Disk.unit().rounded(held))
            }
            held => return Ok(held),
        };
        let entries =
            fs::read_dir(format!("/proc/self/fd/{}", self.top.as_raw_fd())).into_iter().flatten().flatten();
        let names = Vec::from_iter(entries.take(20).map(|entry| quoted(entry.file_name())));
        Err(Error::input(format!("the workspace {cause}; call `remove` on some of {}", names.join(", "))))
    }

    /// Refuses what would take the workspace past a ceiling.
    pub(super) fn require_room(&self, name: &Path, length: u64) -> Result<()> {
        let held = self.require_bounds()?;
        let replaced = self.acting("put", name, || {
            let old = self
                .parent(name)
                .and_then(|(folder, last)| fstatat(folder, last, AtFlags::AT_SYMLINK_NOFOLLOW));
            Ok(old.map_or(0, |old| old.st_blocks as u64 * 512))
        })?;
        for (limit, wanted) in
            [(Limit::FileSize, length), (Limit::Disk, held.saturating_sub(replaced).saturating_add(length))]
        {
            let ceiling = self.plan.run.limits[limit];
            if wanted > ceiling {
                let (key, [wanted, ceiling]) =
                    (limit.key(), [wanted, ceiling].map(|bytes| limit.unit().rounded(bytes)));
                return Err(Error::input(format!(
                    "cannot put {}: that takes {wanted}, and limits.{key} is {ceiling}; raise it",
                    quoted(name)
                )));
            }
        }
        Ok(())
    }

    /// What had the name is unlinked, and never written through.
    pub(super) fn put(&self, name: &Path, content: &[u8]) -> Result<()> {
        self.acting("put", name, || {
            for folder in
                Vec::from_iter(name.ancestors().skip(1).filter(|folder| folder.file_name().is_some()))
                    .into_iter()
                    .rev()
            {
                let (above, last) = self.parent(folder)?;
                unless(Errno::EEXIST, mkdirat(above, last, Mode::S_IRWXU))?;
            }
            let (folder, last) = self.parent(name)?;
            unless(Errno::ENOENT, unlinkat(folder, last, UnlinkatFlags::NoRemoveDir))?;
            File::from(self.open(name, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL, Mode::S_IRWXU)?)
                .write_all(content)
        })
    }

    pub(super) fn get(&self, name: &Path) -> Result<Vec<u8>> {
        self.acting("get", name, || {
            let file = File::from(self.open(
                name,
                OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY,
                Mode::empty(),
            )?);
            let (about, mut content) = (file.metadata()?, Vec::new());
            if !about.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            content.try_reserve_exact(about.len() as usize)?;
            file.take(about.len()).read_to_end(&mut content).map(|_| content)
        })
    }

    /// A running command could move a folder from under the descent.
    pub(super) fn remove(&self, name: &Path, is_running: bool) -> Result<()> {
        self.acting("remove", name, || {
            let (folder, last) = self.parent(name)?;
            Ok(match unlinkat(&folder, last, UnlinkatFlags::NoRemoveDir) {
                Err(Errno::EISDIR) if is_running => unlinkat(&folder, last, UnlinkatFlags::RemoveDir),
                Err(Errno::EISDIR) => last.with_nix_path(|last| remove_tree_at(folder.as_fd(), last))?,
                removed => removed,
            }?)
        })
    }
}

fn unless(harmless: Errno, result: nix::Result<()>) -> nix::Result<()> {
    result.or_else(|errno| if errno == harmless { Ok(()) } else { Err(errno) })
}
