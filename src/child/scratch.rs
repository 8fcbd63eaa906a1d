//! The scratch folder: filling it, sizing it, and removing one that lies on the host.

use super::Setup;
use super::message::{Handle, Message};
use crate::plan::backstops::{Backstops, SMALLEST_FILE};
use crate::plan::invocation::Invocation;
use crate::sys::{self, fd};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat};
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat};
use nix::sys::statfs::fstatfs;
use nix::unistd::{UnlinkatFlags, unlinkat};
use std::ffi::CStr;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub(super) struct Scratch {
    pub(super) folder: OwnedFd,
    /// Present exactly when both are filesystems of the run's own.
    pub(super) shared_memory: Option<OwnedFd>,
}

impl Scratch {
    pub(super) fn place_files(&self, invocation: &Invocation) -> Result<()> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        invocation.files.iter().try_for_each(|(name, content)| match content {
            Some(content) => {
                fd::write_all(openat(&self.folder, name.as_c_str(), flags, Mode::S_IRWXU)?, content)
            }
            None => nix::sys::stat::mkdirat(&self.folder, name.as_c_str(), Mode::S_IRWXU),
        })
    }

    /// Gives a step its room on top of what is there, and returns the bytes and files that are.
    /// A folder that an earlier run has made keeps the size that it got then.
    pub(super) fn resize(&self, setup: &Setup, backstops: &Backstops) -> Result<(u64, u64)> {
        let Some(shared_memory) = &self.shared_memory else {
            return Ok((0, 0));
        };
        let settings = sys::mount::settings(shared_memory.as_fd())?;
        make_room(settings.as_fd(), usage(shared_memory.as_fd())?, backstops.shared_memory_bytes)?;

        let used = usage(self.folder.as_fd())?;
        if !setup.scratch.continues() {
            let settings = sys::mount::settings(self.folder.as_fd())?;
            make_room(settings.as_fd(), used, backstops.scratch_bytes)?;
            setup.tell(Message::Here(Handle::ScratchSettings), Some(settings.as_fd()))?;
        }
        Ok(used)
    }
}

/// The bytes and the files in use on a filesystem.
pub(crate) fn usage(filesystem: BorrowedFd) -> Result<(u64, u64)> {
    let status = fstatfs(filesystem)?;
    let blocks = status.blocks().saturating_sub(status.blocks_free());
    Ok((blocks * status.block_size() as u64, status.files().saturating_sub(status.files_free())))
}

/// Sizes a tmpfs so that it has `room` on top of these bytes and files.
pub(crate) fn make_room(settings: BorrowedFd, (bytes, files): (u64, u64), room: u64) -> Result<()> {
    fn decimal(buffer: &mut [u8; 24], number: u64) -> Result<&CStr> {
        write!(&mut buffer[..], "{number}").map_err(|_| Errno::ERANGE)?;
        CStr::from_bytes_until_nul(buffer).map_err(|_| Errno::ERANGE)
    }
    let (mut size, mut count) = ([0; 24], [0; 24]);
    let size = decimal(&mut size, bytes + room)?;
    let count = decimal(&mut count, files + room / SMALLEST_FILE)?;
    sys::mount::reconfigure(settings, &[(c"size", size), (c"nr_inodes", count)])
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
pub(crate) fn remove_tree(path: &CStr) -> Result<()> {
    remove_tree_at(AT_FDCWD, path)
}

pub(crate) fn remove_tree_at(parent: BorrowedFd, path: &CStr) -> Result<()> {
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
