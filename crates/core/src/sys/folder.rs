//! Measuring a filesystem, and removing a folder that a hostile program has had.

use super::fd;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat};
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat};
use nix::sys::statfs::fstatfs;
use nix::unistd::{UnlinkatFlags, unlinkat};
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The bytes and the files in use on a filesystem.
pub fn usage(filesystem: BorrowedFd) -> Result<(u64, u64)> {
    let status = fstatfs(filesystem)?;
    let blocks = status.blocks().saturating_sub(status.blocks_free());
    Ok((blocks * status.block_size() as u64, status.files().saturating_sub(status.files_free())))
}

fn open_folder(parent: BorrowedFd, name: &CStr) -> Result<OwnedFd> {
    let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let folder = match openat(parent, name, flags, Mode::empty()) {
        Err(Errno::EACCES) => {
            fchmodat(parent, name, Mode::S_IRWXU, FchmodatFlags::NoFollowSymlink)?;
            openat(parent, name, flags, Mode::empty())
        }
        opened => opened,
    }?;
    nix::sys::stat::fchmod(&folder, Mode::S_IRWXU)?;
    Ok(folder)
}

/// Removes a folder of any depth in constant memory, following no link. Nothing may be writing to it.
pub fn remove_tree(path: &CStr) -> Result<()> {
    remove_tree_at(AT_FDCWD, path)
}

/// For a folder that another sandbox shares, whose processes may still be on their way out.
pub(crate) fn remove_patiently(path: &CStr) {
    for _ in 0..100 {
        if remove_tree(path).is_ok() || nix::sys::stat::lstat(path).is_err() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
}

pub fn remove_tree_at(parent: BorrowedFd, path: &CStr) -> Result<()> {
    let (mut folder, mut depth) = (open_folder(parent, path)?, 0usize);
    loop {
        (folder, depth) = match empty_or_descend(&folder)? {
            Some(inner) => (inner, depth + 1),
            None if depth == 0 => return unlinkat(parent, path, UnlinkatFlags::RemoveDir),
            None => (open_folder(folder.as_fd(), c"..")?, depth - 1),
        };
    }
}

/// Removes a folder's entries up to the first folder that is not empty, and opens that.
fn empty_or_descend(folder: &OwnedFd) -> Result<Option<OwnedFd>> {
    let mut buffer = [0; 4096];
    while let Some(names) = fd::read_names(folder.as_fd(), &mut buffer)? {
        for name in names {
            let removed = match unlinkat(folder, name, UnlinkatFlags::NoRemoveDir) {
                Err(Errno::EISDIR) => unlinkat(folder, name, UnlinkatFlags::RemoveDir),
                removed => removed,
            };
            match removed {
                Err(Errno::ENOTEMPTY) => return open_folder(folder.as_fd(), name).map(Some),
                removed => removed?,
            }
        }
    }
    Ok(None)
}
