//! Users, groups and capabilities of the calling thread.
//!
//! They change through raw calls: libc's wrappers would signal every thread that they remember, and after a raw
//! `clone` those threads do not exist.

use super::syscall;
use nix::Result;
use serde::{Deserialize, Serialize};

pub const VERSION_3: u32 = 0x2008_0522;
const CAP_DAC_OVERRIDE: u32 = 1;
const CAP_FOWNER: u32 = 3;
const CAP_SETPCAP: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ids {
    pub user: u32,
    pub group: u32,
}

/// Whom init becomes, and so every process of the sandbox.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct User {
    pub ids: Ids,
    pub drops_groups: bool,
    /// Keeps CAP_DAC_OVERRIDE.
    pub passes_modes: bool,
    /// Whether other processes of that user may look into init.
    pub is_dumpable: bool,
}

pub(crate) fn assume(user: &User) -> Result<()> {
    if user.drops_groups {
        // SAFETY: an empty list.
        unsafe { syscall!(SYS_setgroups, 0, 0) }?;
    }
    if user.passes_modes { become_user_past_modes(user.ids) } else { become_user(user.ids) }?;
    nix::sys::prctl::set_dumpable(user.is_dumpable)
}

pub fn become_user(Ids { user, group }: Ids) -> Result<()> {
    // SAFETY: no memory is passed.
    unsafe {
        syscall!(SYS_setresgid, group, group, group)?;
        syscall!(SYS_setresuid, user, user, user).map(drop)
    }
}

/// Those that can be dropped from the bounding set. Only a holder of CAP_SETPCAP can do that, or needs to.
pub(crate) fn droppable_capabilities() -> std::ops::Range<u32> {
    // SAFETY: no memory is passed.
    let read = |number: u32| unsafe { syscall!(SYS_prctl, libc::PR_CAPBSET_READ, number) };
    match capabilities() {
        Ok([effective, ..]) if effective & 1 << CAP_SETPCAP == 0 => 0..0,
        // Linux 5.9 has 41.
        _ => 0..(41..).find(|number| read(*number).is_err()).unwrap_or_default(),
    }
}

/// Effective, permitted and inheritable capabilities 0 to 31, and then the same of the rest.
fn capabilities() -> Result<[u32; 6]> {
    let (mut header, mut sets) = ([VERSION_3, 0], [0u32; 6]);
    // SAFETY: a version 3 header takes two triples of sets.
    unsafe { syscall!(SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) }.map(|_| sets)
}

fn set_capabilities(sets: [u32; 6]) -> Result<()> {
    let mut header = [VERSION_3, 0];
    // SAFETY: as above.
    unsafe { syscall!(SYS_capset, header.as_mut_ptr(), sets.as_ptr()) }.map(drop)
}

/// Becomes `ids`, and keeps across exec the one capability that lets it past file modes.
pub fn become_user_past_modes(ids: Ids) -> Result<()> {
    const ONLY: u32 = 1 << CAP_DAC_OVERRIDE;
    // SAFETY: no memory is passed.
    let prctl =
        |option: i32, first: i32, second: u32| unsafe { syscall!(SYS_prctl, option, first, second, 0, 0) };
    // With this bit, `access` answers as `open` would.
    prctl(libc::PR_SET_SECUREBITS, libc::SECBIT_NO_SETUID_FIXUP, 0)?;
    become_user(ids)?;
    set_capabilities([ONLY, ONLY, ONLY, 0, 0, 0])?;
    prctl(libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_RAISE, CAP_DAC_OVERRIDE).map(drop)
}

/// After a change of its file ids, takes back root's rights over the modes and owners of files.
pub fn regain_file_rights() -> Result<()> {
    let mut sets = capabilities()?;
    sets[0] |= sets[1] & (1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER);
    set_capabilities(sets)
}

/// Whether this process is under somebody else's seccomp filter.
pub fn is_filtered() -> bool {
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_prctl, libc::PR_GET_SECCOMP, 0, 0, 0, 0) != Ok(0) }
}
