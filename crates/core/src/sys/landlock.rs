//! Building a Landlock ruleset.

use super::{adopt, fd, syscall};
use crate::protocol::{During, Failure, Stage};
use crate::spec::Ruleset;
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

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
pub(crate) fn create(spec: &Ruleset) -> Result<OwnedFd, Failure> {
    let handled = [spec.files, spec.network, spec.scopes];
    // SAFETY: `handled` has the layout of landlock_ruleset_attr, and the result is a new descriptor.
    let ruleset = unsafe {
        adopt(
            syscall!(SYS_landlock_create_ruleset, handled.as_ptr(), size_of_val(&handled), 0)
                .during(Stage::Ruleset)?,
        )
    };
    for (position, (path, rights)) in spec.rules.iter().enumerate() {
        let allowed =
            fd::pin(AT_FDCWD, path).and_then(|file| allow_beneath(ruleset.as_fd(), file.as_fd(), *rights));
        allowed.during(Stage::Rule(position))?;
    }
    Ok(ruleset)
}
