//! Adds up folders a little at a time, so that a large one does not hold up the other ceilings.

use super::descriptors::{FileId, id_of, is_kind};
use crate::plan::backstops::SMALLEST_FILE;
use crate::sys::fd::read_names;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::{FileStat, Mode, fstat, fstatat};
use nix::unistd::{AccessFlags, faccessat, geteuid};
use std::collections::{BTreeSet, HashSet};
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const DEEPEST: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Tally {
    pub(super) bytes: u64,
    /// The lengths of files above the `file_size` ceiling.
    pub(super) oversize: BTreeSet<u64>,
    /// Folders that the program could fill but that were too deep or could not be read.
    pub(super) unseen: u64,
    pub(super) set_id_file: Option<CString>,
}

pub(super) struct Walk {
    pub(super) tally: Tally,
    file_size: u64,
    /// A file that is linked twice, or moves during the walk, counts once.
    seen: HashSet<FileId>,
    /// Open folders, with the names read from each and not yet looked at.
    stack: Vec<(OwnedFd, Vec<CString>)>,
    deepest: usize,
}

/// What a file costs against `disk`.
pub(super) fn cost(status: &FileStat) -> u64 {
    (status.st_blocks as u64 * 512).max(SMALLEST_FILE)
}

impl Walk {
    pub(super) fn new<'a>(roots: impl IntoIterator<Item = BorrowedFd<'a>>, file_size: u64) -> Self {
        let mut walk =
            Self { tally: Tally::default(), file_size, seen: HashSet::new(), stack: Vec::new(), deepest: 0 };
        for root in roots {
            if fstat(root).is_ok_and(|status| walk.count(&status, c".")) {
                walk.descend(open_folder(root, c"."));
            }
        }
        walk.deepest = walk.stack.len() + DEEPEST;
        walk
    }

    /// Looks at up to `budget` entries. True once the walk is complete.
    pub(super) fn advance(&mut self, budget: usize) -> bool {
        for _ in 0..budget {
            let Some((folder, names)) = self.stack.last_mut() else { break };
            let Some(name) = names.pop() else {
                match read_names(folder.as_fd(), &mut [0; 4096]) {
                    Ok(Some(batch)) => names.extend(batch.map(CStr::to_owned)),
                    _ => drop(self.stack.pop()),
                }
                continue;
            };
            match fstatat(&*folder, name.as_c_str(), AtFlags::AT_SYMLINK_NOFOLLOW) {
                Ok(status) => {
                    let is_worth_entering =
                        is_kind(&status, libc::S_IFDIR) && !is_sealed(folder, &name, &status);
                    let inner = is_worth_entering.then(|| open_folder(folder.as_fd(), &name));
                    if let (true, Some(inner)) = (self.count(&status, &name), inner) {
                        self.descend(if self.stack.len() < self.deepest { inner } else { Err(Errno::ELOOP) });
                    }
                }
                Err(Errno::ENOENT) => {}
                Err(_) => self.tally.unseen += 1,
            }
        }
        self.stack.is_empty()
    }

    pub(super) fn finish(mut self) -> Tally {
        self.advance(usize::MAX);
        self.tally
    }

    /// True for a folder that is new to this walk.
    fn count(&mut self, status: &FileStat, name: &CStr) -> bool {
        if !self.seen.insert(id_of(status)) {
            return false;
        }
        self.tally.bytes += cost(status);
        if is_kind(status, libc::S_IFREG) && status.st_mode & (libc::S_ISUID | libc::S_ISGID) != 0 {
            self.tally.set_id_file = Some(name.to_owned());
        }
        if is_kind(status, libc::S_IFREG) && status.st_size as u64 > self.file_size {
            self.tally.oversize.insert(status.st_size as u64);
        }
        is_kind(status, libc::S_IFDIR)
    }

    fn descend(&mut self, folder: nix::Result<OwnedFd>) {
        match folder {
            Ok(folder) => self.stack.push((folder, Vec::new())),
            Err(Errno::ENOENT) => {}
            Err(_) => self.tally.unseen += 1,
        }
    }
}

fn open_folder(parent: BorrowedFd, name: &CStr) -> nix::Result<OwnedFd> {
    let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    openat(parent, name, flags, Mode::empty())
}

/// Another user's folder that is closed to the caller, such as lost+found, is closed to the program too.
fn is_sealed(parent: &OwnedFd, name: &CStr, status: &FileStat) -> bool {
    status.st_uid != geteuid().as_raw()
        && faccessat(parent, name, AccessFlags::X_OK, AtFlags::empty()).is_err()
}
