//! The proxy's process: what its connections share, and the loop that accepts them.

use super::broker::Broker;
use super::gate::Gate;
use super::{Event, Setup, connection};
use qharden_core::channel::Channel;
use qharden_core::probe::machine::{Context as ProbeContext, Record, become_probe};
use qharden_core::restrict::restrict_self;
use qharden_core::sys::{self, fd};
use qharden_policy::error::{Context, Error, Result};
use qharden_policy::limits::Limit;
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
    control: &'static Channel,
    most_connections: u64,
    most_traffic: u64,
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

fn tell(control: &Channel, event: &Event) {
    // A proxy whose refusals nobody hears must not go on.
    if control.send(event, &[]).is_err() {
        sys::process::exit(1);
    }
}

/// Starts a thread that nobody waits for.
pub(super) fn detach(body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().stack_size(512 << 10).spawn(body).map(drop)
}

pub(super) fn main(control: Channel, supervisor: OwnedFd) -> i32 {
    let control = &*Box::leak(Box::new(control));
    let served = Server::new(control).and_then(|server| Box::leak(Box::new(server)).run(supervisor.as_fd()));
    served.unwrap_or_else(|error| tell(control, &Event::Failed(error.to_string())));
    0
}

impl Server {
    fn new(control: &'static Channel) -> Result<Self> {
        let (Setup { spec, trust, probe }, record) = control.receive().cannot("prepare the proxy")?;
        let record = record
            .first()
            .map(|file| Record::map(Some(file.as_fd())))
            .transpose()
            .cannot("prepare the probe")?;
        sys::use_built_in_resolver();
        restrict_self(&spec.user, spec.ruleset.as_ref(), &spec.restrictions).map_err(|failure| {
            Error::host(format!("cannot confine the proxy: {}", failure.errno().desc()))
        })?;
        tell(control, &Event::Confined);
        if let Some((ops, record)) = probe.zip(record) {
            become_probe(
                &ops,
                ProbeContext { record, environment: &[], key: [0; 2], first_slot: 0, before_exec: || () },
                drop,
            );
        }
        let mut brokers = BTreeMap::new();
        for (name, credential) in &spec.egress.credentials {
            let secret =
                String::from_utf8_lossy(&control.receive_bytes().cannot("prepare the proxy")?.0).into_owned();
            brokers.insert(
                name.clone(),
                Broker::new(name, credential, secret, trust.client_for(name)?, &spec.checks),
            );
        }
        let ((pipes, open, traffic), gate) =
            (Default::default(), Gate { egress: spec.egress, checks: spec.checks });
        let (most_connections, most_traffic) = (spec.most_connections, spec.most_traffic);
        Ok(Self { gate, brokers, pipes, control, most_connections, most_traffic, open, traffic })
    }

    fn run(&'static self, supervisor: BorrowedFd) -> Result<()> {
        // False once the supervisor has died.
        let awaits =
            |descriptor: BorrowedFd| fd::await_readable([supervisor, descriptor], None) == Ok([false, true]);
        let handed = awaits(self.control.as_fd()).then(|| self.control.receive_bytes().ok()?.1.pop());
        let Some(door) = handed.flatten() else {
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
                detach(move || connection::serve(seat, client)).cannot("start a thread of the proxy")?;
            }
        }
        Ok(())
    }

    /// A connection that the program has just closed gets a moment to be noticed.
    fn seat(&'static self) -> Option<Seat> {
        let (began, most) = (Instant::now(), self.most_connections);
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
        if total <= self.most_traffic {
            return Ok(());
        }
        self.tell(Event::Over(Limit::Traffic, total));
        Err(io::Error::other("over the traffic ceiling"))
    }
}
