//! The network namespace.

use crate::sys;
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, bind, listen, socket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

pub(super) fn enter_new(has_loopback: bool) -> nix::Result<()> {
    // The kernel frees network namespaces late, so under churn their quota can run out for a moment.
    let mut pauses_ms = [10, 40, 150, 300].into_iter();
    while let Err(errno) = unshare(CloneFlags::CLONE_NEWNET) {
        let pause = pauses_ms.next().filter(|_| errno == Errno::ENOSPC).ok_or(errno)?;
        std::thread::sleep(std::time::Duration::from_millis(pause));
    }
    if has_loopback {
        sys::socket::bring_loopback_up(
            socket(AddressFamily::Unix, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?.as_fd(),
        )?;
    }
    Ok(())
}

/// A socket stays in the namespace that it was made in, so a process outside can accept connections from inside.
pub(super) fn listen_at(address: std::net::SocketAddr) -> nix::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let listener = socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    bind(listener.as_raw_fd(), &SockaddrStorage::from(address))?;
    listen(&listener, Backlog::new(256)?).map(|()| listener)
}
