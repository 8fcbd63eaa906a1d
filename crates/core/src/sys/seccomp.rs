//! Answering the calls that a filter hands over.

use super::syscall;
use nix::Result;
use nix::errno::Errno;
use std::os::fd::{AsRawFd, BorrowedFd};

/// From Linux 5.19, a signal can be kept from interrupting a call that the supervisor has begun to answer.
pub(crate) fn listener_flags() -> libc::c_ulong {
    let all = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: the kernel checks the flags, and then fails on the null program.
    match unsafe { syscall!(SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, all, 0) } {
        Err(Errno::EINVAL) => libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
        _ => all,
    }
}

/// Asks the kernel (6.6 and later) to switch straight between a waiting call and the supervisor.
pub fn prefer_direct_switches(listener: BorrowedFd) {
    const SYNC_WAKE_UP: u64 = 1;
    // SAFETY: the flags are passed by value.
    let _ = unsafe {
        syscall!(SYS_ioctl, listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP)
    };
}

/// The next waiting call. ENOENT means that its thread was interrupted or has died.
pub fn receive(listener: BorrowedFd) -> Result<libc::seccomp_notif> {
    // SAFETY: the kernel demands a zeroed structure, and fills it.
    unsafe {
        let mut waiting: libc::seccomp_notif = std::mem::zeroed();
        syscall!(SYS_ioctl, listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut waiting)?;
        Ok(waiting)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Answer {
    Fail(i32),
    Return(i64),
    /// Execute the call. Safe only if the decision rests on registers alone.
    Continue,
    /// Leave it waiting.
    Later,
}

pub fn answer(listener: BorrowedFd, id: u64, answer: Answer) -> Result<()> {
    let (val, error, flags) = match answer {
        Answer::Later => return Ok(()),
        Answer::Fail(errno) => (0, -errno, 0),
        Answer::Return(value) => (value, 0, 0),
        Answer::Continue => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
    };
    let response = libc::seccomp_notif_resp { id, val, error, flags };
    // SAFETY: the kernel reads one response.
    unsafe { syscall!(SYS_ioctl, listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response) }
        .map(drop)
}

/// Whether the call still waits, and so whether its thread's number has meant that thread all along.
pub fn is_waiting(listener: BorrowedFd, id: u64) -> bool {
    // SAFETY: the kernel reads one id.
    unsafe { syscall!(SYS_ioctl, listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const id) }
        .is_ok()
}

/// Gives the waiting thread a copy of `file`, in place of `replaced` if that is set, and returns its number there.
pub fn give_descriptor(
    listener: BorrowedFd,
    id: u64,
    file: BorrowedFd,
    cloexec: bool,
    replaced: Option<u32>,
) -> Result<i64> {
    let gift = libc::seccomp_notif_addfd {
        id,
        flags: replaced.map_or(0, |_| libc::SECCOMP_ADDFD_FLAG_SETFD as u32),
        srcfd: file.as_raw_fd() as u32,
        newfd: replaced.unwrap_or(0),
        newfd_flags: if cloexec { libc::O_CLOEXEC as u32 } else { 0 },
    };
    // SAFETY: the kernel reads one request.
    unsafe { syscall!(SYS_ioctl, listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const gift) }
}
