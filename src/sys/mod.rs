//! Safe wrappers for the system calls that nix lacks, or wraps in a way that allocates.
//!
//! Except for [`warm_heap`], [`process::spawn_within`], [`signals::unblock_in`], [`service`] and [`ptrace`], nothing here allocates, locks or logs, so all of it may run between fork and exec.
#![allow(unsafe_code)]

pub(crate) mod environment;
pub(crate) mod fd;
pub(crate) mod identity;
pub(crate) mod ipc;
pub(crate) mod landlock;
pub(crate) mod mount;
pub(crate) mod process;
pub(crate) mod ptrace;
pub(crate) mod seccomp;
pub(crate) mod service;
pub(crate) mod signals;
pub(crate) mod socket;
pub(crate) mod writes;

use std::os::fd::{FromRawFd, OwnedFd};

/// A raw system call whose arguments are widened to registers and whose -1 becomes an `Err`.
macro_rules! syscall {
    ($number:ident $(, $argument:expr)* $(,)?) => {
        nix::errno::Errno::result(libc::syscall(libc::$number $(, $argument as libc::c_long)*))
    };
}
pub(crate) use syscall;

/// # Safety
/// `descriptor` was just returned by the kernel, so nothing else owns it.
unsafe fn adopt(descriptor: libc::c_long) -> OwnedFd {
    // SAFETY: the caller's promise.
    unsafe { OwnedFd::from_raw_fd(descriptor as i32) }
}

/// Bytes from the kernel's random source.
pub(crate) fn random() -> nix::Result<u64> {
    let mut value = 0u64;
    // SAFETY: the kernel writes eight bytes into `value`; a request this small is never cut short.
    unsafe { syscall!(SYS_getrandom, &raw mut value, 8, 0) }?;
    Ok(value)
}

/// CLOCK_MONOTONIC in nanoseconds: a time that one process can hand to another.
pub(crate) fn now() -> u64 {
    let time = nix::time::ClockId::CLOCK_MONOTONIC.now();
    time.map_or(0, |time| time.tv_sec() as u64 * 1_000_000_000 + time.tv_nsec() as u64)
}

pub(crate) fn page_size() -> u64 {
    // SAFETY: reads a constant of the process.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// The first two numbers of the kernel's release.
pub(crate) fn kernel_version() -> Option<(u32, u32)> {
    let names = nix::sys::utsname::uname().ok()?;
    let mut numbers =
        names.release().to_str()?.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

/// Not procfs's, which before Linux 6.4 reads a file that is closed to a thread with the program's file ids.
pub(crate) fn ticks_per_second() -> u64 {
    // SAFETY: reads a constant of the process.
    unsafe { libc::sysconf(libc::_SC_CLK_TCK) as u64 }
}

/// Faults in the start of the heap with one call, which is much cheaper than page by page.
pub(crate) fn warm_heap() {
    const WARMED: usize = 352 << 10;
    #[cfg(target_env = "gnu")]
    // SAFETY: populating pages changes no content, and fails harmlessly outside the heap.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 * WARMED as i32);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 * WARMED as i32);
        let block = libc::malloc(WARMED);
        let start = block.map_addr(|address| address & !(page_size() as usize - 1));
        libc::madvise(start, WARMED, libc::MADV_POPULATE_WRITE);
        libc::free(block);
    }
}
