//! Holding a run still, with its clock: for a workspace's pause, or to walk large folders.

use super::disk::Look;
use super::{Handles, Watch, freeze};
use crate::report::Breach;
use nix::Result;
use nix::errno::Errno;
use qharden_core::sys;

impl Watch {
    /// Stops every process, and the clock, while `wait` runs. That is told whether they did stop, and returns whether
    /// they are to go on.
    pub(crate) fn pause(&mut self, wait: impl Fn(Result<()>) -> bool) {
        let mut frozen_ns = 0;
        let hold = |frozen: Result<()>| {
            let (since, counts) = (sys::now(), frozen.is_ok());
            let goes_on = wait(frozen);
            frozen_ns = if counts { sys::now() - since } else { 0 };
            goes_on
        };
        self.tree
            .afresh()
            .and_then(|tree| freeze::during(tree, self.user, hold))
            .unwrap_or_else(|errno| _ = wait(Err(errno)));
        self.discount(frozen_ns);
    }

    /// Takes the time that has just passed off the clock.
    fn discount(&mut self, nanoseconds: u64) {
        self.started = self.started.map(|started| started + nanoseconds);
        self.last_pause = sys::now() - nanoseconds..sys::now();
    }

    pub(crate) fn calls_for_hold(&self) -> bool {
        self.ended.is_none() && self.disk.calls_for_hold()
    }

    /// Holds the run still, and walks the host's folders meanwhile. A run that is over gets no further.
    pub(crate) fn measure_held(&mut self, handles: &Handles) -> Result<Option<Breach>> {
        let (since, mut measured) = (sys::now(), None);
        if self.can_freeze {
            freeze::during(self.tree.afresh()?, self.user, |frozen| {
                measured = (frozen != Err(Errno::EPERM)).then(|| self.measure_whole(handles, since));
                matches!(measured, None | Some(Ok(None)))
            })?;
        }
        self.can_freeze = measured.is_some();
        measured.unwrap_or_else(|| {
            // The program's parents can notice this, and a timer of its own could undo it.
            self.tree.signal(libc::SIGSTOP);
            let measured = self.measure_whole(handles, since);
            self.tree.signal(if matches!(measured, Ok(None)) { libc::SIGCONT } else { libc::SIGKILL });
            measured
        })
    }

    fn measure_whole(&mut self, handles: &Handles, held_since: u64) -> Result<Option<Breach>> {
        let tally = self.disk.host.walk()?;
        let free_ns = (sys::now() - held_since).min(self.free_hold_ns);
        self.free_hold_ns -= free_ns;
        self.discount(free_ns);
        self.measure(handles, Look::Walked(tally))
    }
}
