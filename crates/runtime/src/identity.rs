//! Root, acting as the program's user.

use nix::errno::Errno;
use nix::sys::prctl::{get_dumpable, set_dumpable};
use nix::unistd::{setfsgid, setfsuid};
use qharden_core::spec::Ids;
use qharden_core::sys::identity::{become_user, become_user_past_modes};
use qharden_policy::host::ProgramUser;

/// Runs `action` with this thread creating and opening files as `ids`.
pub(crate) fn with_file_ids<T>(ids: Ids, action: impl FnOnce() -> T) -> T {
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

/// Root in a container lacks CAP_SYS_PTRACE. So if `attach` is refused, this thread becomes the program's user for
/// good, and tries again.
pub(crate) fn attach_as(
    user: &mut Option<ProgramUser>,
    attach: impl Fn() -> nix::Result<()>,
) -> nix::Result<()> {
    let attached = attach();
    match user.take_if(|_| attached == Err(Errno::EPERM)) {
        Some(ProgramUser { ids, passes_modes: true }) => become_user_past_modes(ids).and_then(|()| attach()),
        Some(ProgramUser { ids, passes_modes: false }) => become_user(ids).and_then(|()| attach()),
        None => attached,
    }
}
