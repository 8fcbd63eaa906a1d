//! Ctrl-C and its relatives, delivered as a descriptor so that a run can be ended in good order.

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use qharden_core::sys::signals;
use qharden_policy::error::{Context, Result};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

/// How long an orderly end may take.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Interrupt(Arc<OwnedFd>);

impl Interrupt {
    /// Call this before starting any thread.
    pub(super) fn catch() -> Result<Self> {
        let ending = ending_signals();
        // Ctrl-Z would stop the watchdog and not the program.
        let stopping = Signal::SIGTSTP | Signal::SIGTTIN | Signal::SIGTTOU;
        (ending | stopping).thread_block().cannot("block signals")?;
        signals::descriptor_for(&ending).map(|descriptor| Self(descriptor.into())).cannot("watch for signals")
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// From now on, a signal ends the process soon even if it is stuck in a write that nobody reads. Each sandbox ends with it.
    pub(super) fn enforce(&self) {
        let interrupt = self.clone();
        let wait = move || {
            while poll(&mut [PollFd::new(interrupt.descriptor(), PollFlags::POLLIN)], PollTimeout::NONE)
                .is_err()
            {}
            std::thread::sleep(GRACE);
            interrupt.honour();
        };
        // With no thread to spare, the signals end the process at once.
        if std::thread::Builder::new().stack_size(64 << 10).spawn(wait).is_err() {
            let _ = ending_signals().thread_unblock();
        }
    }

    /// Does not return if a signal has arrived.
    pub(super) fn honour(&self) {
        if let Some(signal) = signals::take(&self.0) {
            signals::die_of(signal);
        }
    }
}

fn ending_signals() -> SigSet {
    let ending = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
    ending.into_iter().filter(|signal| !signals::is_ignored(*signal)).collect()
}
