//! What `pause` and `resume` in one thread, and the supervisor of a command in another, tell each other.

use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use qharden_policy::error::{Context, Error, Result};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

#[derive(Default)]
struct State {
    is_paused: bool,
    is_running: bool,
    is_frozen: bool,
    is_closed: bool,
    failure: Option<Errno>,
}

pub(crate) struct Pauses {
    state: Mutex<State>,
    changed: Condvar,
    /// Readable exactly while `is_paused`.
    wanted: EventFd,
    /// Readable once `is_closed`.
    pub(crate) closing: EventFd,
}

/// A command, from its start until this is dropped.
pub(crate) struct Running<'a>(&'a Pauses);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.state().is_running = false;
        self.0.changed.notify_all();
    }
}

pub(crate) fn closed() -> Error {
    Error::input("the workspace is closed")
}

impl Pauses {
    pub(crate) fn new() -> Result<Self> {
        let flag = || {
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).cannot("create an eventfd")
        };
        Ok(Self { state: Mutex::default(), changed: Condvar::new(), wanted: flag()?, closing: flag()? })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while<'a>(
        &self,
        state: MutexGuard<'a, State>,
        holds: fn(&mut State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.changed.notify_all();
        self.changed.wait_while(state, holds).unwrap_or_else(PoisonError::into_inner)
    }

    fn set_paused(&self, state: &mut State, is_paused: bool) {
        state.is_paused = is_paused;
        let _ = if is_paused { self.wanted.write(1).map(drop) } else { self.wanted.read().map(drop) };
    }

    pub(crate) fn wanted(&self) -> BorrowedFd<'_> {
        self.wanted.as_fd()
    }

    /// Waits for the command before, if there is one.
    pub(crate) fn begin(&self) -> Result<Running<'_>> {
        let mut state = self.wait_while(self.state(), |state| state.is_running && !state.is_paused);
        match *state {
            State { is_closed: true, .. } => return Err(closed()),
            State { is_paused: true, .. } => {
                return Err(Error::input("the workspace is paused; resume it first"));
            }
            _ => state.is_running = true,
        }
        Ok(Running(self))
    }

    /// Tells `action` whether a command runs. If none does, none starts meanwhile.
    pub(crate) fn knowing<T>(&self, action: impl FnOnce(bool) -> T) -> T {
        let state = Some(self.state()).filter(|state| !state.is_running);
        action(state.is_none())
    }

    pub(crate) fn pause(&self) -> Result<()> {
        let mut state = Some(self.state()).filter(|state| !state.is_closed).ok_or_else(closed)?;
        self.set_paused(&mut state, true);
        let mut state =
            self.wait_while(state, |state| state.is_paused && state.is_running && !state.is_frozen);
        state.failure.take().map_or(Ok(()), |errno| {
            let hint = if errno == Errno::EPERM {
                "; that takes ptrace, so kernel.yama.ptrace_scope must be 0 or 1"
            } else {
                ""
            };
            Err(Error::host(format!("cannot pause the command, so it runs on: {}{hint}", errno.desc())))
        })
    }

    pub(crate) fn resume(&self) -> Result<()> {
        let mut state = Some(self.state()).filter(|state| !state.is_closed).ok_or_else(closed)?;
        self.set_paused(&mut state, false);
        drop(self.wait_while(state, |state| state.is_frozen && !state.is_paused));
        Ok(())
    }

    /// Returns once no command runs.
    pub(crate) fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        self.set_paused(&mut state, false);
        let _ = self.closing.write(1);
        drop(self.wait_while(state, |state| state.is_running));
    }

    /// For the supervisor, with the result of freezing. Returns at the end of the pause: whether the command is to go on.
    pub(crate) fn wait_out(&self, frozen: nix::Result<()>) -> bool {
        let mut state = self.state();
        match frozen {
            Ok(()) => state.is_frozen = true,
            Err(errno) => {
                state.failure = state.is_paused.then_some(errno);
                self.set_paused(&mut state, false);
            }
        }
        let mut state = self.wait_while(state, |state| state.is_paused);
        state.is_frozen = false;
        self.changed.notify_all();
        !state.is_closed
    }
}
