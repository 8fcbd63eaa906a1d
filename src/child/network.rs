//! The run's network namespace. It is the slowest part of the set-up, so a helper makes it on
//! another core while init builds the root.

use super::Setup;
use super::message::{During, Failure, Message, Stage};
use crate::plan::Plan;
use crate::policy::egress::PROXY;
use crate::sys::process;
use crate::sys::{self, fd};
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, bind, listen, socket};
use nix::sys::stat::Mode;
use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// Least, first and greatest size of a TCP buffer. The greatest is what a socket is charged for.
const TCP_BUFFER: &[u8] = b"4096 65536 131072";

/// Runs `meanwhile`, and afterwards init is in a new network namespace if the plan has one.
pub(super) fn enter_after<T>(
    plan: &Plan,
    meanwhile: impl FnOnce() -> Result<T, Failure>,
) -> Result<T, Failure> {
    if !plan.has(CloneFlags::CLONE_NEWNET) {
        return meanwhile();
    }
    let made = Cell::new(Err(Errno::ECHILD));
    let helper = || {
        made.set(create(plan.policy.loopback));
        0
    };
    // SAFETY: the helper makes only system calls, and is waited for before `made` is read or another
    // child is started. A mixed-up errno could only misname a failure, not hide one.
    let pid = unsafe { process::spawn_sharing_memory(libc::CLONE_FILES, &helper) }.during(Stage::Network)?;
    let _ = process::move_to_another_core(pid);
    let result = meanwhile();
    if process::wait(libc::P_PID, pid, libc::WEXITED).is_err() {
        process::exit(1);
    }
    made.into_inner()
        .and_then(|namespace| setns(namespace, CloneFlags::CLONE_NEWNET))
        .during(Stage::Network)?;
    result
}

fn create(loopback: bool) -> nix::Result<OwnedFd> {
    // The kernel frees network namespaces late, so under churn their quota can run out for a moment.
    let mut pauses_ms = [10, 40, 150, 300].into_iter();
    while let Err(errno) = unshare(CloneFlags::CLONE_NEWNET) {
        let pause = pauses_ms.next().filter(|_| errno == Errno::ENOSPC).ok_or(errno)?;
        std::thread::sleep(std::time::Duration::from_millis(pause));
    }
    let socket = socket(AddressFamily::Unix, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    if loopback {
        sys::socket::bring_loopback_up(socket.as_fd())?;
    }
    sys::socket::namespace_of(socket.as_fd())
}

/// Call this only after [`enter_after`]: the settings belong to the writer's network namespace.
pub(super) fn bound_tcp_buffers(plan: &Plan, proc: BorrowedFd) -> Result<(), Failure> {
    if plan.has(CloneFlags::CLONE_NEWNET) && plan.policy.loopback && plan.may_call("socket") {
        for setting in [c"sys/net/ipv4/tcp_rmem", c"sys/net/ipv4/tcp_wmem"] {
            let file = openat(proc, setting, OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty());
            file.and_then(|file| fd::write_all(file, TCP_BUFFER)).during(Stage::Network)?;
        }
    }
    Ok(())
}

/// A socket stays in the namespace that it was made in, so the proxy can listen inside and dial from outside.
pub(super) fn open_door_to_proxy(setup: &Setup) -> nix::Result<()> {
    if !setup.plan.has_proxy {
        return Ok(());
    }
    let door = socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    bind(door.as_raw_fd(), &SockaddrStorage::from(PROXY))?;
    listen(&door, Backlog::new(256)?)?;
    setup.tell(Message::ProxyDoor, Some(door.as_fd()))
}
