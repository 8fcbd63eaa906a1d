//! Building a Landlock ruleset.

use super::{adopt, syscall};
use nix::errno::Errno;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

pub(crate) const PATH_BENEATH: i32 = 1;

pub fn abi_version() -> Result<u32, Errno> {
    const VERSION: u32 = 1;
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_landlock_create_ruleset, 0, 0, VERSION) }.map(|version| version as u32)
}

pub fn allow_beneath(ruleset: BorrowedFd, path: BorrowedFd, rights: u64) -> Result<(), Errno> {
    #[repr(C, packed)]
    struct PathBeneath(u64, i32);
    let rule = PathBeneath(rights, path.as_raw_fd());
    // SAFETY: `rule` has the layout of landlock_path_beneath_attr.
    unsafe { syscall!(SYS_landlock_add_rule, ruleset.as_raw_fd(), PATH_BENEATH, &raw const rule, 0) }
        .map(drop)
}

/// The kernel refuses a right that it does not know, so nothing is left out in silence.
pub(crate) fn create(handled: [u64; 3]) -> Result<OwnedFd, Errno> {
    // SAFETY: `handled` has the layout of landlock_ruleset_attr, and the result is a new descriptor.
    unsafe { Ok(adopt(syscall!(SYS_landlock_create_ruleset, handled.as_ptr(), size_of_val(&handled), 0)?)) }
}
