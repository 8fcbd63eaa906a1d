//! A file that qharden writes after a run, in a place that the program may have been able to reach.

use nix::fcntl::{AtFlags, OFlag, open, openat, renameat};
use nix::sys::stat::{FileStat, Mode, fstat, fstatat, stat};
use nix::unistd::{AccessFlags, UnlinkatFlags, access, unlinkat};
use qharden_core::sys;
use qharden_policy::error::{Error, Result, describe};
use qharden_policy::text::quoted;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

pub(super) struct Destination {
    path: PathBuf,
    target: Target,
    replaces: bool,
}

enum Target {
    /// /dev/stdout, a pipe or the like.
    Stream(File),
    /// The file is replaced whole, so a link or a forgery left under its name is not followed or kept.
    InFolder(OwnedFd),
}

impl Destination {
    /// Fails now, not after the run, if the place cannot be written.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let target = Self::target(path).map_err(|cause| failed(path, cause))?;
        Ok(Self { path: path.to_owned(), target, replaces: true })
    }

    fn target(path: &Path) -> io::Result<Target> {
        // Opened anew, a redirected stdout would have a position of its own.
        match path.to_str() {
            Some("/dev/stdout" | "-") => {
                return Ok(Target::Stream(io::stdout().as_fd().try_clone_to_owned()?.into()));
            }
            Some("/dev/stderr") => {
                return Ok(Target::Stream(io::stderr().as_fd().try_clone_to_owned()?.into()));
            }
            _ => {}
        }
        let is_special =
            fs::symlink_metadata(path).is_ok_and(|found| !found.is_file() && !found.is_symlink());
        let is_descriptor = ["/dev/fd", "/proc"].iter().any(|start| path.starts_with(start));
        if is_special || is_descriptor || path.file_name().is_none() {
            return File::options().append(true).open(path).map(Target::Stream);
        }
        let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        access(folder, AccessFlags::W_OK)?;
        Ok(Target::InFolder(open(
            folder,
            OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?))
    }

    pub(super) fn is_stream(&self) -> bool {
        matches!(self.target, Target::Stream(_))
    }

    /// Where a file appears meanwhile, [`Destination::write`] fails and leaves it.
    pub(super) fn unless_it_exists(self) -> Self {
        Self { replaces: false, ..self }
    }

    pub(super) fn write(self, content: impl AsRef<[u8]>) -> Result<()> {
        let content = content.as_ref();
        let written = match self.target {
            Target::Stream(mut stream) => stream.write_all(content),
            Target::InFolder(folder) => put(&folder, &self.path, content, self.replaces),
        };
        written.map_err(|cause| failed(&self.path, cause))
    }
}

fn put(folder: &OwnedFd, path: &Path, content: &[u8], replaces: bool) -> io::Result<()> {
    let temporary = format!(".qharden-{:016x}", sys::random()?);
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let file = openat(folder, temporary.as_str(), flags, Mode::from_bits_truncate(0o666))?;
    let name = path.file_name().unwrap_or_default();
    let existing = fstatat(folder, name, AtFlags::AT_SYMLINK_NOFOLLOW);
    let moved = sys::fd::write_all(&file, content).and_then(|()| match existing {
        Ok(_) if !replaces => Err(nix::errno::Errno::EEXIST),
        _ => renameat(folder, temporary.as_str(), folder, name),
    });
    if moved.is_err() {
        let _ = unlinkat(folder, temporary.as_str(), UnlinkatFlags::NoRemoveDir);
    }
    moved?;
    let identity = |status: FileStat| (status.st_dev, status.st_ino);
    if stat(path).map(identity) != fstat(&file).map(identity) {
        return Err(io::Error::other(
            "its folder was replaced during the run, so what is there now is not qharden's",
        ));
    }
    Ok(())
}

fn failed(path: &Path, cause: io::Error) -> Error {
    Error::input(format!("cannot write {}: {}", quoted(path), describe(cause)))
}

/// What two spellings of one file have in common. Streams have none.
pub(super) fn identity(path: &Path) -> Option<PathBuf> {
    let is_stream = path == Path::new("-")
        || path.metadata().is_ok_and(|found| !found.is_file())
        || path.starts_with("/dev/fd");
    path.canonicalize().or_else(|_| std::path::absolute(path)).ok().filter(|_| !is_stream)
}
