//! The one way out of a run: an HTTP and CONNECT proxy, which is also the credential broker.
//!
//! Each run has its own, in a process of its own. So nothing that the program sends can stall or bloat the
//! supervisor, and a secret is in no memory that a sandbox's init is a copy of.

mod broker;
mod connection;
mod gate;
pub(crate) mod http;
mod location;
mod refusal;
pub(crate) mod scrub;
mod server;
mod trust;
pub(crate) mod tunnel;
mod wire;

pub(crate) use trust::Trust;

use crate::error::{Context, Error, Result};
use crate::plan::Plan;
use crate::policy::limits::Limit;
use crate::report::Denial;
use crate::sys::{self, process::Child};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const LONGEST_EVENT: usize = 8 << 10;

/// What the proxy tells the supervisor, always before the program can notice.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Ready,
    Failed(String),
    Refused(Denial),
    Over(Limit, u64),
}

/// Dropping it ends the proxy.
pub(crate) struct Proxy {
    control: OwnedFd,
    _process: Child,
}

impl Proxy {
    /// Returns once the proxy has its secrets.
    pub(crate) fn start(plan: &Plan, trust: &Trust) -> Result<Self> {
        const PATIENCE_MS: u16 = 30_000;
        let pair = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC);
        let (control, theirs) = pair.cannot("create the proxy's socket")?;
        let supervisor = sys::process::pidfd_open(std::process::id() as i32).cannot("open a pidfd")?;
        let mut kept = [theirs.as_raw_fd(), supervisor.as_raw_fd()];
        kept.sort_unstable();
        let serve = move || server::main(plan, trust, theirs, supervisor);
        let proxy = Self { control, _process: sys::service::start(&kept, serve).cannot("start the proxy")? };
        while poll(&mut [PollFd::new(proxy.events(), PollFlags::POLLIN)], PATIENCE_MS) == Err(Errno::EINTR) {}
        match proxy.next_event()? {
            Some(Event::Ready) => Ok(proxy),
            _ => Err(Error::host("the proxy did not start")),
        }
    }

    /// Hands over the listening socket that init has made.
    pub(crate) fn serve(&self, door: BorrowedFd) -> Result<()> {
        sys::socket::send(self.control.as_fd(), b".", Some(door), [0; 2]).cannot("start the proxy")
    }

    /// Readable while an event waits.
    pub(crate) fn events(&self) -> BorrowedFd<'_> {
        self.control.as_fd()
    }

    /// A proxy that has failed or died is an error, since the program is not to blame for what follows.
    pub(crate) fn next_event(&self) -> Result<Option<Event>> {
        let mut bytes = vec![0; LONGEST_EVENT];
        let length = match sys::socket::receive(self.events(), &mut bytes) {
            Err(Errno::EAGAIN) => return Ok(None),
            received => received.map_or(0, |(length, _)| length),
        };
        match serde_json::from_slice(&bytes[..length]) {
            Ok(Event::Failed(cause)) => Err(Error::host(cause)),
            Ok(event) => Ok(Some(event)),
            Err(_) => Err(Error::host("the run's proxy has died")),
        }
    }
}
