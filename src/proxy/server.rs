//! The proxy's process: what its connections share, and the loop that accepts them.

use super::broker::Broker;
use super::gate::Gate;
use super::{Event, Trust, connection};
use crate::error::{Context, Result};
use crate::plan::Plan;
use crate::policy::limits::{Limit, Limits};
use crate::sys::{self, identity};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use std::collections::BTreeMap;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

pub(super) struct Server {
    pub(super) gate: Gate,
    pub(super) brokers: BTreeMap<String, Broker>,
    pub(super) pipes: super::wire::Pipes,
    control: BorrowedFd<'static>,
    limits: Limits,
    open: AtomicU64,
    traffic: AtomicU64,
}

/// One connection's place under the ceiling.
pub(super) struct Seat(pub(super) &'static Server);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, SeqCst);
    }
}

fn tell(control: BorrowedFd, event: &Event) {
    // A proxy whose refusals nobody hears must not go on.
    if serde_json::to_vec(event).map(|bytes| sys::socket::send(control, &bytes, None, [0; 2])).ok()
        != Some(Ok(()))
    {
        sys::process::exit(1);
    }
}

pub(super) fn main(plan: &Plan, trust: &Trust, control: OwnedFd, supervisor: OwnedFd) -> i32 {
    let control = OwnedFd::as_fd(Box::leak(Box::new(control)));
    let served = Server::new(plan, trust, control)
        .and_then(|server| Box::leak(Box::new(server)).run(supervisor.as_fd()));
    served.unwrap_or_else(|error| tell(control, &Event::Failed(error.to_string())));
    0
}

impl Server {
    fn new(plan: &Plan, trust: &Trust, control: BorrowedFd<'static>) -> Result<Self> {
        let most_descriptors = plan.host.hard_limit(Resource::RLIMIT_NOFILE);
        prctl::set_dumpable(false)
            .and_then(|()| prctl::set_name(c"sandbox-proxy"))
            .and_then(|()| prctl::set_no_new_privs())
            .and_then(|()| setrlimit(Resource::RLIMIT_NOFILE, most_descriptors, most_descriptors))
            .cannot("prepare the proxy")?;
        let credentials = plan.policy.egress.credentials.iter();
        let brokers = credentials
            .map(|(name, found)| Ok((name.clone(), Broker::new(name, found, trust, &plan.lifted)?)));
        let brokers = brokers.collect::<Result<_>>()?;
        if plan.host.is_root {
            identity::drop_supplementary_groups()
                .and_then(|()| identity::become_user(plan.outer_user))
                .cannot("drop the proxy's privileges")?;
        }
        sys::service::use_built_in_resolver();
        let (pipes, open, traffic) = Default::default();
        Ok(Self { gate: Gate::new(plan), brokers, pipes, control, limits: plan.run.limits, open, traffic })
    }

    fn run(&'static self, supervisor: BorrowedFd) -> Result<()> {
        // False once the supervisor has died.
        let awaits = |descriptor: BorrowedFd| {
            let mut watched = [supervisor, descriptor].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            while poll(&mut watched, PollTimeout::NONE).is_err() {}
            watched[0].any() == Some(false)
        };
        self.tell(Event::Ready);
        let handed = awaits(self.control).then(|| sys::socket::receive(self.control, &mut [0]));
        let Some(Ok((_, Some(door)))) = handed else {
            return Ok(());
        };
        let door = TcpListener::from(door);
        door.set_nonblocking(true).cannot("prepare the proxy")?;
        while awaits(door.as_fd()) {
            let client = match door.accept() {
                Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::ECONNABORTED)) => {
                    continue;
                }
                accepted => accepted.cannot("accept a connection to the proxy")?.0,
            };
            if let Some(seat) = self.seat() {
                sys::service::detach(move || connection::serve(seat, client))
                    .cannot("start a thread of the proxy")?;
            }
        }
        Ok(())
    }

    /// A connection that the program has just closed gets a moment to be noticed.
    fn seat(&'static self) -> Option<Seat> {
        let (began, most) = (Instant::now(), self.limits[Limit::Connections]);
        while self.open.load(SeqCst) >= most {
            if began.elapsed() > Duration::from_millis(300) {
                self.tell(Event::Over(Limit::Connections, most + 1));
                return None;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        self.open.fetch_add(1, SeqCst);
        Some(Seat(self))
    }

    pub(super) fn tell(&self, event: Event) {
        tell(self.control, &event);
    }

    /// Counts bytes before they are passed on.
    pub(super) fn charge(&self, bytes: usize) -> io::Result<()> {
        let total = self.traffic.fetch_add(bytes as u64, SeqCst) + bytes as u64;
        if total <= self.limits[Limit::Traffic] {
            return Ok(());
        }
        self.tell(Event::Over(Limit::Traffic, total));
        Err(io::Error::other("over the traffic ceiling"))
    }
}
