//! The network namespace. It is the slowest part of a start, so a child makes it on another core while init builds the root.

use crate::protocol::{During, Failure, Stage};
use crate::spec::Namespaces;
use crate::sys::{self, process};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, bind, listen, socket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// Runs `meanwhile`, and afterwards init is in a new network namespace if it is to have one.
pub(super) fn enter_after<T>(
    namespaces: &Namespaces,
    meanwhile: impl FnOnce() -> Result<T, Failure>,
) -> Result<T, Failure> {
    if namespaces.flags & libc::CLONE_NEWNET == 0 {
        return meanwhile();
    }
    let mut made = Err(Errno::ECHILD);
    let mut make = || {
        made = create(namespaces.has_loopback);
        0
    };
    // SAFETY: the child makes only system calls, and is waited for before `made` is read or another child is started.
    // A mixed-up errno could only misname a failure, not hide one.
    let pid = unsafe { process::spawn_on_spare_stack(libc::CLONE_VM | libc::CLONE_FILES, &mut make) };
    let pid = pid.during(Stage::Network)?;
    let _ = process::move_to_another_core(pid);
    let result = meanwhile();
    if process::wait(libc::P_PID, pid, libc::WEXITED).is_err() {
        process::exit(1);
    }
    made.and_then(|namespace| setns(namespace, CloneFlags::CLONE_NEWNET)).during(Stage::Network)?;
    result
}

fn create(has_loopback: bool) -> nix::Result<OwnedFd> {
    // The kernel frees network namespaces late, so under churn their quota can run out for a moment.
    let mut pauses_ms = [10, 40, 150, 300].into_iter();
    while let Err(errno) = unshare(CloneFlags::CLONE_NEWNET) {
        let pause = pauses_ms.next().filter(|_| errno == Errno::ENOSPC).ok_or(errno)?;
        std::thread::sleep(std::time::Duration::from_millis(pause));
    }
    let socket = socket(AddressFamily::Unix, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    if has_loopback {
        sys::socket::bring_loopback_up(socket.as_fd())?;
    }
    sys::socket::namespace_of(socket.as_fd())
}

/// A socket stays in the namespace that it was made in, so a process outside can accept connections from inside.
pub(super) fn listen_at(address: std::net::SocketAddr) -> nix::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let listener = socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    bind(listener.as_raw_fd(), &SockaddrStorage::from(address))?;
    listen(&listener, Backlog::new(256)?).map(|()| listener)
}
