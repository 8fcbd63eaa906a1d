//! Ctrl-C and its relatives, delivered as a descriptor so that a run can be ended in good order.

use crate::error::{Context, Result};
use crate::sys::signals;
use nix::sys::signal::{SigSet, Signal};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub(super) struct Interrupt(OwnedFd);

impl Interrupt {
    /// Call this before starting any thread.
    pub(super) fn catch() -> Result<Self> {
        let ending = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
        let ending: SigSet = ending.into_iter().filter(|signal| !signals::is_ignored(*signal)).collect();
        // Ctrl-Z would stop the watchdog and not the program.
        let stopping = Signal::SIGTSTP | Signal::SIGTTIN | Signal::SIGTTOU;
        (ending | stopping).thread_block().cannot("block signals")?;
        signals::descriptor_for(&ending).map(Self).cannot("watch for signals")
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Does not return if a signal has arrived.
    pub(super) fn honour(&self) {
        if let Some(signal) = signals::take(&self.0) {
            signals::die_of(signal);
        }
    }
}
