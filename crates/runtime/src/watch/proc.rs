//! Reading /proc while the processes in it come and go.

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use qharden_core::sys::fd::read_names;
use std::os::fd::{AsFd, OwnedFd};

/// `None` where the process has gone. Any other failure would blind the watch, so it stays one.
pub(super) fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        // ENXIO is from the files of a network namespace that has gone with it.
        Err(Errno::ENOENT | Errno::ESRCH | Errno::ENXIO) => Ok(None),
        Err(errno) => Err(errno),
    }
}

pub(super) fn open_folder(parent: impl AsFd, path: &str) -> Result<OwnedFd> {
    openat(parent, path, OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
}

pub(super) fn read(folder: impl AsFd, path: &str) -> Result<Option<String>> {
    let file = openat(folder, path, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty());
    unless_gone(file.and_then(|file| read_from_start(&file)))
}

pub(super) fn read_from_start(file: &OwnedFd) -> Result<String> {
    let (mut bytes, mut buffer) = (Vec::new(), [0; 4096]);
    loop {
        match nix::sys::uio::pread(file, &mut buffer, bytes.len() as i64)? {
            0 => return Ok(String::from_utf8_lossy(&bytes).into_owned()),
            length => bytes.extend_from_slice(&buffer[..length]),
        }
    }
}

/// The names in `task` or `fd`; none if the process has gone.
pub(super) fn list(parent: impl AsFd, path: &str) -> Result<Vec<String>> {
    let (mut all, mut buffer) = (Vec::new(), [0; 4096]);
    if let Some(folder) = unless_gone(open_folder(parent, path))? {
        while let Some(names) = unless_gone(read_names(folder.as_fd(), &mut buffer))?.flatten() {
            all.extend(names.map(|name| name.to_string_lossy().into_owned()));
        }
    }
    Ok(all)
}

/// The number after `label` at the start of a line.
pub(super) fn number(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

/// A "Label: 12 kB" line in bytes; zero if it is absent, as it is for a process that has exited.
pub(super) fn bytes(text: &str, label: &str) -> u64 {
    number(text, label).unwrap_or(0) * 1024
}
