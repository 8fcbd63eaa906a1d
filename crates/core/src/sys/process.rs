//! Starting, waiting for and signalling processes.

use super::{Key, adopt, fd, syscall};
use nix::Result;
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{SigSet, SigmaskHow};
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// A process that is killed when this is dropped, and reaped if it is a child of this one.
#[derive(Debug)]
pub struct Child {
    pub pid: i32,
    pidfd: OwnedFd,
    /// A fork of that process has no say over it.
    owner: Option<u32>,
}

/// Readable once the process has ended.
impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Child {
    pub(crate) fn new(pid: i32, pidfd: OwnedFd) -> Self {
        Self { pid, pidfd, owner: Some(std::process::id()) }
    }

    /// For a child that nobody has reaped.
    pub(crate) fn open(pid: i32) -> Result<Self> {
        let pidfd = pidfd_open(pid)
            .inspect_err(|_| _ = kill(pid, libc::SIGKILL).and(wait(libc::P_PID, pid, libc::WEXITED)));
        pidfd.map(|pidfd| Self::new(pid, pidfd))
    }

    pub(crate) fn kill(&self) {
        let _ = signal(self.as_fd(), libc::SIGKILL);
    }

    /// Gives it a minute to end by itself.
    pub(crate) fn await_end(&self) {
        let _ = fd::await_readable([self.as_fd()], Some(super::now() + 60_000_000_000));
    }

    pub(crate) fn disown(mut self) {
        self.owner = None;
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.owner == Some(std::process::id()) {
            self.kill();
            while matches!(wait(libc::P_PIDFD, self.pidfd.as_raw_fd(), libc::WEXITED), Err(Errno::EINTR)) {}
        }
    }
}

pub(crate) fn has_one_thread() -> bool {
    // A folder has two links besides those of the folders in it.
    nix::sys::stat::stat(c"/proc/self/task").is_ok_and(|threads| threads.st_nlink == 3)
}

/// Runs `body` in a fork with new `namespaces` and every signal blocked, and exits with its result. If `within` holds a
/// user namespace and a PID namespace, the child starts in the first and below the second.
///
/// # Safety
/// The process must have no other thread, which could be holding a lock.
pub(crate) unsafe fn spawn(
    within: &[BorrowedFd],
    namespaces: CloneFlags,
    body: impl Fn() -> i32,
) -> Result<Child> {
    let (pidfd, started) = (Cell::new(-1), Cell::new(Err(Errno::ECHILD)));
    let fork = |flags: i32| {
        let flags = flags | namespaces.bits() | libc::CLONE_PIDFD | libc::SIGCHLD;
        // SAFETY: without CLONE_VM this is a fork. The third argument receives the pidfd everywhere.
        started.set(unsafe { syscall!(SYS_clone, flags, 0, pidfd.as_ptr(), 0, 0) });
        if started.get() == Ok(0) { exit(body()) } else { 0 }
    };
    let blocked_before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    if within.is_empty() {
        fork(0);
    } else {
        // A process cannot leave a user namespace again, and only a member of a PID namespace can make one below it. So
        // two short-lived children lead there, each while its maker sleeps.
        const STEP: i32 = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::SIGCHLD;
        let mut stacks = Vec::<Stack<{ 256 << 10 }>>::with_capacity(2);
        let [low, high] = [1, 2].map(|count| stacks.as_mut_ptr().wrapping_add(count));
        let mut second = Err(Errno::ECHILD);
        let mut join = || {
            let joined = within.iter().try_for_each(|namespace| setns(namespace, CloneFlags::empty()));
            // SAFETY: each stack is this call's own, and the maker sleeps meanwhile.
            second = joined.and_then(|()| unsafe {
                spawn_on(high, STEP | libc::CLONE_PARENT, &mut || fork(libc::CLONE_PARENT))
            });
            0
        };
        // SAFETY: as above.
        let first = unsafe { spawn_on(low, STEP, &mut join) };
        [first, second].into_iter().flatten().for_each(|pid| _ = wait(libc::P_PID, pid, libc::WEXITED));
        started.set(first.and(second).and(started.get()));
    }
    let _ = blocked_before.thread_set_mask();
    // SAFETY: on success the kernel stored a new descriptor.
    let mut child = Child::new(started.get()? as i32, unsafe { adopt(pidfd.get().into()) });
    if !within.is_empty() {
        // The number that the fork returned is one of the inner PID namespace.
        let about =
            std::fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", pidfd.get())).unwrap_or_default();
        child.pid = about
            .lines()
            .find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok())
            .ok_or(Errno::ESRCH)?;
    }
    Ok(child)
}

#[repr(align(16))]
struct Stack<const BYTES: usize> {
    _room: MaybeUninit<[u8; BYTES]>,
}

/// Runs `body` in a child with these `clone` flags.
///
/// # Safety
/// As for [`spawn`]. CLONE_VM must come with CLONE_VFORK.
pub(crate) unsafe fn spawn_on_spare_stack<F: FnMut() -> i32>(flags: i32, body: &mut F) -> Result<i32> {
    /// In a frame, each of its pages would be touched and so copied.
    static mut STACK: Stack<{ 1536 << 10 }> = Stack { _room: MaybeUninit::uninit() };
    // SAFETY: a stack grows down from the end of its memory; the rest is the caller's promise.
    unsafe { spawn_on((&raw mut STACK).add(1), flags, body) }
}

unsafe fn spawn_on<T, F: FnMut() -> i32>(top: *mut T, flags: i32, body: &mut F) -> Result<i32> {
    extern "C" fn start<F: FnMut() -> i32>(body: *mut libc::c_void) -> i32 {
        // SAFETY: the pointer is the reference that was passed below.
        unsafe { (*body.cast::<F>())() }
    }
    // SAFETY: the caller's promise.
    Errno::result(unsafe { libc::clone(start::<F>, top.cast(), flags, std::ptr::from_mut(body).cast()) })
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

pub fn exit(code: i32) -> ! {
    // SAFETY: ends the process without running anything.
    unsafe { libc::_exit(code) }
}

/// Exits under a filter that may allow that only with the key.
pub(crate) fn exit_with_key(code: i32, key: Key) -> ! {
    // SAFETY: ends the process.
    let _ = unsafe { syscall!(SYS_exit_group, code, 0, 0, 0, key[0], key[1]) };
    exit(code)
}

pub(crate) fn kill(pid: i32, signal: i32) -> Result<()> {
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_kill, pid, signal) }.map(drop)
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Ending {
    Exited(i32),
    Signalled(i32),
}

/// A child that has ended.
#[derive(Clone, Copy, Debug)]
pub struct Ended {
    pub pid: i32,
    pub ending: Ending,
    /// The most bytes that it, or a descendant that it waited for, has had resident.
    pub largest_resident: u64,
}

/// `waitid` for children of any kind. `None` if WNOHANG found nobody.
pub fn wait(kind: libc::idtype_t, id: i32, options: i32) -> Result<Option<Ended>> {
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

pub fn pidfd_open(pid: i32) -> Result<OwnedFd> {
    // SAFETY: the result is a new descriptor.
    unsafe { Ok(adopt(syscall!(SYS_pidfd_open, pid, 0)?)) }
}

/// A copy of another process's descriptor.
pub fn copy_descriptor(pid: i32, number: i32) -> Result<OwnedFd> {
    let process = pidfd_open(pid)?;
    // SAFETY: the result is a new descriptor.
    unsafe { Ok(adopt(syscall!(SYS_pidfd_getfd, process.as_raw_fd(), number, 0)?)) }
}

/// Signals the process behind a pidfd or an open /proc/PID, which a reused number cannot mislead.
pub fn signal(process: BorrowedFd, signal: i32) -> Result<()> {
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_pidfd_send_signal, process.as_raw_fd(), signal, 0, 0) }.map(drop)
}

pub fn share_memory(first: i32, second: i32) -> Result<bool> {
    const KCMP_VM: i32 = 1;
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_kcmp, first, second, KCMP_VM, 0, 0) }.map(|order| order == 0)
}

/// While this lives, the scheduler prefers this thread's short bursts to busy processes' long ones.
pub struct ShortSlices(libc::sched_attr);

impl ShortSlices {
    /// Linux before 6.12 ignores the request.
    pub fn request() -> Option<Self> {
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
pub fn is_clone3_forbidden() -> bool {
    // SAFETY: with no arguments to read, the call fails.
    unsafe { syscall!(SYS_clone3, 0, 0) == Err(Errno::EPERM) }
}
