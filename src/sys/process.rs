//! Starting, waiting for and signalling processes.

use super::{adopt, syscall};
use nix::Result;
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{SigSet, SigmaskHow};
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

/// A user and a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ids {
    pub(crate) user: u32,
    pub(crate) group: u32,
}

/// A child that is killed and reaped when this is dropped.
#[derive(Debug)]
pub(crate) struct Child {
    pub(crate) pid: i32,
    pub(crate) pidfd: OwnedFd,
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = signal(std::os::fd::AsFd::as_fd(&self.pidfd), libc::SIGKILL);
        let id = self.pidfd.as_raw_fd();
        while matches!(wait(libc::P_PIDFD, id, libc::WEXITED), Err(Errno::EINTR)) {}
    }
}

/// Runs `body` in a new process, with every signal blocked, and exits with its result.
///
/// The child ends without a signal to its parent, so a host program's SIGCHLD handling never sees it.
///
/// # Safety
/// Other threads may hold locks at this moment, so `body` must not allocate, lock or panic.
pub(crate) unsafe fn spawn(namespaces: CloneFlags, body: impl FnOnce() -> i32) -> Result<Child> {
    let blocked_before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let mut pidfd: libc::c_int = -1;
    let flags = namespaces.bits() | libc::CLONE_PIDFD;
    // SAFETY: without CLONE_VM this is a fork. The third argument receives the pidfd everywhere.
    let result = unsafe { syscall!(SYS_clone, flags, 0, &raw mut pidfd, 0, 0) };
    if result == Ok(0) {
        exit(body());
    }
    let _ = blocked_before.thread_set_mask();
    // SAFETY: on success the kernel stored a new descriptor.
    result.map(|pid| Child { pid: pid as i32, pidfd: unsafe { adopt(pidfd.into()) } })
}

/// Like [`spawn`], but the child starts in the user namespace `within[0]`, and below the PID namespace `within[1]`.
/// It is this process's child all the same. Allocates.
///
/// # Safety
/// As for [`spawn`].
pub(crate) unsafe fn spawn_within(
    within: [BorrowedFd; 2],
    namespaces: CloneFlags,
    body: impl FnOnce() -> i32,
) -> Result<Child> {
    const STEP: i32 = libc::CLONE_VFORK | libc::CLONE_FILES;
    let mut stacks = Vec::<Stack>::with_capacity(5);
    let [low, high] = [1, 5].map(|count| stacks.as_mut_ptr().wrapping_add(count));
    let (body, pidfd, second) = (Cell::new(Some(body)), Cell::new(-1), Cell::new(Err(Errno::ECHILD)));
    let started = Cell::new(Err(Errno::ECHILD));
    // A thread cannot change its user namespace, and only a member of a PID namespace can make one below it. So two
    // short-lived processes lead there, each while its maker sleeps.
    let member = || {
        let flags = namespaces.bits() | libc::CLONE_PIDFD | libc::CLONE_PARENT;
        // SAFETY: as in `spawn`.
        started.set(unsafe { syscall!(SYS_clone, flags, 0, pidfd.as_ptr(), 0, 0) });
        if started.get() == Ok(0) { exit(body.take().map_or(1, |body| body())) } else { 0 }
    };
    let joiner = || {
        let joined = within.into_iter().try_for_each(|namespace| setns(namespace, CloneFlags::empty()));
        // SAFETY: the stack is this call's own, and the caller sleeps meanwhile.
        second.set(joined.and_then(|()| unsafe { spawn_on(high, STEP | libc::CLONE_PARENT, &member) }));
        0
    };
    let blocked_before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: as above.
    let first = unsafe { spawn_on(low, STEP, &joiner) };
    [first, second.get()].into_iter().flatten().for_each(|pid| _ = wait(libc::P_PID, pid, libc::WEXITED));
    let _ = blocked_before.thread_set_mask();
    first.and(second.get()).and(started.get())?;
    // SAFETY: on success the kernel stored a new descriptor.
    let mut child = Child { pid: 0, pidfd: unsafe { adopt(pidfd.get().into()) } };
    let about =
        std::fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", pidfd.get())).unwrap_or_default();
    child.pid =
        about.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok()).ok_or(Errno::ESRCH)?;
    Ok(child)
}

#[repr(align(16))]
struct Stack {
    _room: MaybeUninit<[u8; 64 << 10]>,
}

/// Room for a child that shares its parent's memory. In a frame, each of its pages would be touched and so copied.
static mut STACK: Stack = Stack { _room: MaybeUninit::uninit() };

/// Runs `body` in a child that shares this process's memory, which spares copying its page tables.
///
/// # Safety
/// As for [`spawn`]. Also, until the child has execed or exited, `body` must stay in place and this process
/// must start no other such child. While both run, a failing call in either may overwrite the other's errno.
pub(crate) unsafe fn spawn_sharing_memory<F: Fn() -> i32>(flags: i32, body: &F) -> Result<i32> {
    // SAFETY: a stack grows down from the end of its memory; the rest is the caller's promise.
    unsafe { spawn_on((&raw mut STACK).add(1), flags, body) }
}

unsafe fn spawn_on<F: Fn() -> i32>(top: *mut Stack, flags: i32, body: &F) -> Result<i32> {
    extern "C" fn start<F: Fn() -> i32>(body: *mut libc::c_void) -> i32 {
        // SAFETY: the pointer is the reference that was passed below.
        unsafe { (*body.cast::<F>())() }
    }
    let body = std::ptr::from_ref(body).cast_mut().cast();
    // SAFETY: the caller's promise.
    Errno::result(unsafe { libc::clone(start::<F>, top.cast(), flags | libc::CLONE_VM, body) })
}

/// The scheduler tends to queue a new child behind its parent, even with a core idle. It stays free to move back.
pub(crate) fn move_to_another_core(child: i32) -> Result<()> {
    use nix::sched::{sched_getaffinity, sched_getcpu, sched_setaffinity};
    use nix::unistd::Pid;
    let (child, allowed) = (Pid::from_raw(child), sched_getaffinity(Pid::from_raw(0))?);
    let mut others = allowed;
    others.unset(sched_getcpu()?)?;
    sched_setaffinity(child, &others).and_then(|()| sched_setaffinity(child, &allowed))
}

pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: ends the process without running anything.
    unsafe { libc::_exit(code) }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Exited(i32),
    Signalled(i32),
}

/// A child that has ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ended {
    pub(crate) pid: i32,
    pub(crate) ending: Ending,
    /// The most bytes that it, or a descendant that it waited for, has had resident.
    pub(crate) largest_resident: u64,
}

/// `waitid` for children of any kind. `None` if WNOHANG found nobody.
pub(crate) fn wait(kind: libc::idtype_t, id: i32, options: i32) -> Result<Option<Ended>> {
    // SAFETY: zeroes are valid for both structures, and waitid fills the fields that are read.
    unsafe {
        let (mut info, mut usage): (libc::siginfo_t, libc::rusage) = std::mem::zeroed();
        syscall!(SYS_waitid, kind, id, &raw mut info, options | libc::__WALL, &raw mut usage)?;
        let ending = if info.si_code == libc::CLD_EXITED { Ending::Exited } else { Ending::Signalled };
        Ok((info.si_pid() != 0).then(|| Ended {
            pid: info.si_pid(),
            ending: ending(info.si_status()),
            largest_resident: usage.ru_maxrss as u64 * 1024,
        }))
    }
}

pub(crate) fn pidfd_open(pid: i32) -> Result<OwnedFd> {
    // SAFETY: the result is a new descriptor.
    unsafe { Ok(adopt(syscall!(SYS_pidfd_open, pid, 0)?)) }
}

/// A copy of another process's descriptor.
pub(crate) fn copy_descriptor(pid: i32, number: i32) -> Result<OwnedFd> {
    let process = pidfd_open(pid)?;
    // SAFETY: the result is a new descriptor.
    unsafe { Ok(adopt(syscall!(SYS_pidfd_getfd, process.as_raw_fd(), number, 0)?)) }
}

/// Signals the process behind a pidfd or an open /proc/PID, which a reused number cannot mislead.
pub(crate) fn signal(process: BorrowedFd, signal: i32) -> Result<()> {
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_pidfd_send_signal, process.as_raw_fd(), signal, 0, 0) }.map(drop)
}

pub(crate) fn share_memory(first: i32, second: i32) -> Result<bool> {
    const KCMP_VM: i32 = 1;
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_kcmp, first, second, KCMP_VM, 0, 0) }.map(|order| order == 0)
}

/// While this lives, the scheduler prefers this thread's short bursts to busy processes' long ones.
pub(crate) struct ShortSlices(libc::sched_attr);

impl ShortSlices {
    /// Linux before 6.12 ignores the request.
    pub(crate) fn request() -> Option<Self> {
        const SHORTEST_SLICE_NS: u64 = 100_000;
        // SAFETY: zeroes are a valid sched_attr, and the kernel writes at most its size.
        let before = unsafe {
            let mut attributes: libc::sched_attr = std::mem::zeroed();
            syscall!(SYS_sched_getattr, 0, &raw mut attributes, size_of_val(&attributes), 0).ok()?;
            attributes
        };
        let is_ordinary = before.sched_policy == libc::SCHED_OTHER as u32;
        let short = libc::sched_attr { sched_runtime: SHORTEST_SLICE_NS, ..before };
        (is_ordinary && Self::apply(&short).is_ok()).then(|| Self(before))
    }

    fn apply(attributes: &libc::sched_attr) -> Result<libc::c_long> {
        // SAFETY: the kernel reads the size that sched_getattr stored in the structure.
        unsafe { syscall!(SYS_sched_setattr, 0, std::ptr::from_ref(attributes), 0) }
    }
}

impl Drop for ShortSlices {
    fn drop(&mut self) {
        let _ = Self::apply(&self.0);
    }
}

/// Whether a filter answers `clone3` with EPERM.
pub(crate) fn is_clone3_forbidden() -> bool {
    // SAFETY: with no arguments to read, the call fails.
    unsafe { syscall!(SYS_clone3, 0, 0) == Err(Errno::EPERM) }
}
