//! The Landlock calls that are made after the fork, on a ruleset that the `landlock` crate built.

use super::syscall;
use nix::Result;
use std::os::fd::{AsRawFd, BorrowedFd};

pub(crate) fn abi_version() -> Result<u32> {
    const VERSION: u32 = 1;
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_landlock_create_ruleset, 0, 0, VERSION) }.map(|version| version as u32)
}

pub(crate) fn allow_beneath(ruleset: BorrowedFd, path: BorrowedFd, rights: u64) -> Result<()> {
    const PATH_BENEATH: u32 = 1;
    #[repr(C, packed)]
    struct PathBeneath(u64, i32);
    let rule = PathBeneath(rights, path.as_raw_fd());
    // SAFETY: `rule` has the layout of landlock_path_beneath_attr.
    unsafe { syscall!(SYS_landlock_add_rule, ruleset.as_raw_fd(), PATH_BENEATH, &raw const rule, 0) }
        .map(drop)
}

pub(crate) fn restrict_self(ruleset: BorrowedFd) -> Result<()> {
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }.map(drop)
}
