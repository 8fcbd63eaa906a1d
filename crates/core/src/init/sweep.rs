//! Ends every process of the sandbox.

use super::Init;
use crate::sys::process::{kill, wait};
use nix::errno::Errno;

impl Init {
    /// Init reaps them itself: left to the kernel's teardown, their CPU time would be lost. Returns the most bytes that
    /// one of them has had resident.
    pub(super) fn kill_and_reap_all(&self) -> u64 {
        let mut largest_resident = 0;
        let owns_pid_namespace = self.has(libc::CLONE_NEWPID) && std::process::id() == 1;
        loop {
            // Outside its own PID namespace, -1 would mean every process of the user. There init is a subreaper, so each
            // round hands it the next generation. An unreaped child keeps its number, so no other process can be hit.
            for pid in if owns_pid_namespace { vec![-1] } else { self.children().unwrap_or_default() } {
                let _ = kill(pid, libc::SIGKILL);
            }
            let mut ended = wait(libc::P_ALL, 0, libc::WEXITED);
            if ended.is_err() {
                return largest_resident;
            }
            while let Ok(Some(child)) = ended {
                largest_resident = largest_resident.max(child.largest_resident);
                ended = wait(libc::P_ALL, 0, libc::WEXITED | libc::WNOHANG);
            }
        }
    }

    /// The oldest first.
    pub(super) fn children(&self) -> nix::Result<Vec<i32>> {
        let file = std::fs::File::from(self.open_in_proc("thread-self/children")?);
        let list = std::io::read_to_string(file).map_err(|_| Errno::last())?;
        Ok(list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect())
    }
}
