//! Lets qharden start threads inside an old container.

use qharden_core::sys;
use qharden_policy::error::{Error, Result};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Old container filters answer `clone3` with EPERM, but libc falls back on `clone` only after ENOSYS, so no thread could
/// start. The newest filter's errno wins. Call this before starting any thread, and only in qharden's own process.
pub(super) fn mend() -> Result<()> {
    if !sys::process::is_clone3_forbidden() {
        return Ok(());
    }
    let mend = || -> Result<(), Box<dyn std::error::Error>> {
        let (rules, arch) = ([(libc::SYS_clone3, Vec::new())].into(), std::env::consts::ARCH.try_into()?);
        let filter =
            SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(libc::ENOSYS as u32), arch)?;
        Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
    };
    mend().map_err(|cause| {
        Error::host(format!(
            "this host answers clone3 with EPERM, so no thread can start, and that cannot be mended ({cause}); have its \
             seccomp filter answer ENOSYS, as Docker does from 20.10.10"
        ))
    })
}
