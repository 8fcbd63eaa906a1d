//! Signal dispositions.

use super::{adopt, syscall};
use nix::Result;
use nix::sys::signal::{SigHandler, SigSet, Signal, raise, signal};
use std::os::fd::OwnedFd;

const SIGNAL_SET_BYTES: usize = 8;

/// Restores the default action of every signal, libc's reserved ones included.
pub fn reset_actions() {
    let default_action = [0u64; 4];
    for number in 1..=64 {
        // SAFETY: zeroes are the kernel's sigaction for SIG_DFL. SIGKILL and SIGSTOP refuse harmlessly.
        let _ = unsafe { syscall!(SYS_rt_sigaction, number, default_action.as_ptr(), 0, SIGNAL_SET_BYTES) };
    }
}

/// A descriptor that is readable while one of `signals`, which the caller has blocked, is pending.
pub fn descriptor_for(signals: &SigSet) -> Result<OwnedFd> {
    let (set, flags) = (std::ptr::from_ref(signals.as_ref()), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
    // SAFETY: the kernel reads the start of the set, and returns a new descriptor.
    unsafe { Ok(adopt(syscall!(SYS_signalfd4, -1, set, SIGNAL_SET_BYTES, flags)?)) }
}

/// Takes one pending signal from a descriptor made by [`descriptor_for`].
pub fn take(descriptor: &OwnedFd) -> Option<Signal> {
    let mut info = [0; size_of::<libc::signalfd_siginfo>()];
    nix::unistd::read(descriptor, &mut info).ok()?;
    Signal::try_from(i32::from_ne_bytes(*info.first_chunk()?)).ok()
}

/// Whether the process was started with `signal` ignored, as under `nohup`.
pub fn is_ignored(signal: Signal) -> bool {
    let mut action = [0usize; 4];
    // SAFETY: the kernel writes one sigaction, whose first word is the handler.
    let read = unsafe { syscall!(SYS_rt_sigaction, signal, 0, action.as_mut_ptr(), SIGNAL_SET_BYTES) };
    read.is_ok() && action[0] == libc::SIG_IGN
}

/// Dies of `cause`, which is how a shell learns that a command was interrupted.
pub fn die_of(cause: Signal) -> ! {
    // SAFETY: the default action runs no code of ours.
    let _ = unsafe { signal(cause, SigHandler::SigDfl) };
    let _ = SigSet::from(cause).thread_unblock();
    let _ = raise(cause);
    super::process::exit(128 + cause as i32)
}

/// Keeps the signals that the caller has blocked from staying blocked in a command.
pub fn unblock_in(command: &mut std::process::Command) {
    // SAFETY: the hook makes one system call.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(command, || Ok(SigSet::empty().thread_set_mask()?))
    };
}
