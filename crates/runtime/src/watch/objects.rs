//! A confined run's memfds, semaphores and shared memory. With no /dev/shm of its own to keep and count them, the
//! supervisor holds each as a memfd, and their names in a table.

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SealFlag, fcntl, open};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::{Mode, fchmod, fstat};
use qharden_core::sys::fd::is_last_reference;
use qharden_policy::plan::backstops::SMALLEST_FILE;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;

/// Each takes one of the supervisor's descriptors.
const MOST: usize = 512;

#[derive(Default)]
pub(crate) struct Objects {
    /// Open read-only.
    held: Vec<Rc<OwnedFd>>,
    names: BTreeMap<Vec<u8>, Rc<OwnedFd>>,
}

pub(super) fn reopen(file: &OwnedFd, flags: OFlag) -> Result<OwnedFd> {
    open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_str(), flags | OFlag::O_CLOEXEC, Mode::empty())
}

impl Objects {
    fn create(&mut self) -> Result<Rc<OwnedFd>> {
        self.release_unused();
        if self.held.len().max(self.names.len()) >= MOST {
            return Err(Errno::ENOSPC);
        }
        let file = memfd_create(c"qharden", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        // No execute bit, and the broker refuses to set one.
        fchmod(&file, Mode::from_bits_truncate(0o666))?;
        let held = Rc::new(reopen(&file, OFlag::O_RDONLY)?);
        self.held.push(Rc::clone(&held));
        Ok(held)
    }

    pub(crate) fn anonymous(&mut self) -> Result<OwnedFd> {
        reopen(&*self.create()?, OFlag::O_RDWR)
    }

    pub(crate) fn open(&mut self, name: &[u8], flags: OFlag) -> Result<OwnedFd> {
        let file = match self.names.get(name) {
            Some(_) if flags.contains(OFlag::O_CREAT | OFlag::O_EXCL) => return Err(Errno::EEXIST),
            Some(file) => Rc::clone(file),
            None if flags.contains(OFlag::O_CREAT) => self.create()?,
            None => return Err(Errno::ENOENT),
        };
        self.names.insert(name.to_vec(), Rc::clone(&file));
        // The fourth access mode counts as neither reader nor writer, and would hide the reference.
        let access = if flags.intersects(OFlag::O_ACCMODE) { OFlag::O_RDWR } else { OFlag::O_RDONLY };
        reopen(&file, access | (flags & (OFlag::O_TRUNC | OFlag::O_APPEND)))
    }

    pub(crate) fn link(&mut self, old: &[u8], new: &[u8]) -> Result<()> {
        let file = Rc::clone(self.names.get(old).ok_or(Errno::ENOENT)?);
        match self.names.contains_key(new) {
            true => Err(Errno::EEXIST),
            false if self.names.len() >= MOST => Err(Errno::ENOSPC),
            false => {
                self.names.insert(new.to_vec(), file);
                Ok(())
            }
        }
    }

    pub(crate) fn unlink(&mut self, name: &[u8]) -> Result<()> {
        self.names.remove(name).map(drop).ok_or(Errno::ENOENT)
    }

    /// An O_PATH descriptor is a reference that no lease sees, so what seems unused is emptied and sealed.
    pub(super) fn release_unused(&mut self) {
        let retire = |file: &OwnedFd| {
            let writable = reopen(file, OFlag::O_RDWR | OFlag::O_TRUNC)?;
            fcntl(&writable, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW))?;
            fstat(&writable).map(|status| status.st_size == 0)
        };
        self.held.retain(|file| {
            Rc::strong_count(file) > 1 || !is_last_reference(file.as_fd()) || retire(file) != Ok(true)
        });
    }

    pub(super) fn bytes(&mut self) -> Result<u64> {
        self.release_unused();
        self.held.iter().map(|file| Ok((fstat(&**file)?.st_blocks as u64 * 512).max(SMALLEST_FILE))).sum()
    }
}
