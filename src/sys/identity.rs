//! Users, groups and capabilities of the calling thread.
//!
//! They change through raw calls: libc's wrappers would signal every thread that they remember, and after a raw
//! `clone` those threads do not exist.

use super::process::Ids;
use super::syscall;
use nix::Result;
use nix::errno::Errno;

pub(crate) const VERSION_3: u32 = 0x2008_0522;
const CAP_DAC_OVERRIDE: u32 = 1;
const CAP_FOWNER: u32 = 3;

pub(crate) fn drop_supplementary_groups() -> Result<()> {
    // SAFETY: an empty list.
    unsafe { syscall!(SYS_setgroups, 0, 0) }.map(drop)
}

pub(crate) fn become_user(Ids { user, group }: Ids) -> Result<()> {
    // SAFETY: no memory is passed.
    unsafe {
        syscall!(SYS_setresgid, group, group, group)?;
        syscall!(SYS_setresuid, user, user, user).map(drop)
    }
}

/// Runs `action` with this thread creating and opening files as `ids`.
pub(crate) fn with_file_ids<T>(ids: Ids, action: impl FnOnce() -> T) -> T {
    use nix::sys::prctl::{get_dumpable, set_dumpable};
    use nix::unistd::{setfsgid, setfsuid};
    let dumpable = get_dumpable();
    let (group, user) = (setfsgid(ids.group.into()), setfsuid(ids.user.into()));
    let result = action();
    setfsuid(user);
    setfsgid(group);
    // A change of credentials clears the flag for the whole process.
    if dumpable == Ok(true) {
        let _ = set_dumpable(true);
    }
    result
}

/// Empties every capability set. Only a holder of CAP_SETPCAP can, or needs to, empty the bounding set.
pub(crate) fn drop_capabilities() -> Result<()> {
    for capability in 0.. {
        // SAFETY: no memory is passed.
        match unsafe { syscall!(SYS_prctl, libc::PR_CAPBSET_DROP, capability, 0, 0, 0) } {
            Ok(_) => {}
            Err(Errno::EINVAL | Errno::EPERM) => break,
            Err(errno) => return Err(errno),
        }
    }
    let (header, nothing) = ([VERSION_3, 0], [0u32; 6]);
    // SAFETY: a version 3 header takes two triples of sets.
    unsafe { syscall!(SYS_capset, header.as_ptr(), nothing.as_ptr()) }.map(drop)
}

pub(crate) fn capability_count() -> i32 {
    // SAFETY: no memory is passed.
    let read = |number: i32| unsafe { syscall!(SYS_prctl, libc::PR_CAPBSET_READ, number) };
    // Linux 5.9 has 41.
    (41..).find(|number| read(*number).is_err()).unwrap_or_default()
}

/// Swaps the caller's session keyring for an empty one.
pub(crate) fn leave_session_keyring() -> Result<()> {
    // SAFETY: a null name asks for an anonymous keyring.
    match unsafe { syscall!(SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0) } {
        Ok(_) | Err(Errno::ENOSYS) => Ok(()),
        Err(errno) => Err(errno),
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
pub(crate) fn become_user_past_modes(ids: Ids) -> Result<()> {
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

/// Who a confined program is, when root has started it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProgramUser {
    pub(crate) ids: Ids,
    pub(crate) passes_modes: bool,
}

/// Root in a container lacks CAP_SYS_PTRACE. So if `attach` is refused, this thread becomes the program's user for
/// good, and tries again.
pub(crate) fn attach_as(user: &mut Option<ProgramUser>, attach: impl Fn() -> Result<()>) -> Result<()> {
    let attached = attach();
    match user.take_if(|_| attached == Err(Errno::EPERM)) {
        Some(ProgramUser { ids, passes_modes: true }) => become_user_past_modes(ids).and_then(|()| attach()),
        Some(ProgramUser { ids, passes_modes: false }) => become_user(ids).and_then(|()| attach()),
        None => attached,
    }
}

/// Keeps across exec the two capabilities with which a process can enter a sibling's namespaces.
pub(crate) fn keep_only_setns() -> Result<()> {
    const KEPT: [u32; 2] = [18, 21]; // CAP_SYS_CHROOT and CAP_SYS_ADMIN
    let set = KEPT.iter().map(|capability| 1 << capability).sum();
    set_capabilities([set, set, set, 0, 0, 0])?;
    // SAFETY: no memory is passed.
    let raise =
        |kept| unsafe { syscall!(SYS_prctl, libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_RAISE, kept, 0, 0) };
    KEPT.into_iter().try_for_each(|kept| raise(kept).map(drop))
}

/// Inside [`with_file_ids`], takes back root's rights over the modes and owners of files.
pub(crate) fn regain_file_rights() -> Result<()> {
    let mut sets = capabilities()?;
    sets[0] |= sets[1] & (1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER);
    set_capabilities(sets)
}

/// Whether this process is under somebody else's seccomp filter.
pub(crate) fn is_filtered() -> bool {
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_prctl, libc::PR_GET_SECCOMP, 0, 0, 0, 0) != Ok(0) }
}
