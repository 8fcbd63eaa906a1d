//! Init's side of a warm start: it asks the template for a fork, and gives that its namespaces and its recipe.

use super::Setup;
use super::init::{Event, next_event};
use super::message::{During, Failure, Handle, Message, Stage};
use super::sweep;
use crate::plan::invocation::Command;
use crate::sys::{self, process, socket};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// Those that a fork enters. It is born in the PID namespace, and makes its own user namespace.
pub(crate) const JOINED: [&CStr; 5] = [
    c"/proc/self/ns/net",
    c"/proc/self/ns/ipc",
    c"/proc/self/ns/uts",
    c"/proc/self/ns/cgroup",
    c"/proc/self/ns/mnt",
];
/// Where a fork has its socket to init, and the filter's listener, once its recipe has closed all else.
pub(crate) const SOCKET: i32 = 3;
pub(crate) const LISTENER: i32 = 4;
const PATIENCE_NS: u64 = 30_000_000_000;

#[derive(Clone, Copy)]
pub(crate) struct Template<'a> {
    pub(crate) channel: BorrowedFd<'a>,
    /// Its user namespace and its PID namespace.
    pub(crate) namespaces: [BorrowedFd<'a>; 2],
}

pub(crate) struct Errand<'a> {
    pub(crate) template: Template<'a>,
    pub(crate) recipe: Vec<u8>,
}

/// A child of init's that is fully restricted, and waits to begin.
pub(super) struct Fork {
    socket: OwnedFd,
    pid: i32,
}

/// A fork that the template makes while init builds the root.
pub(super) struct Request(OwnedFd);

impl Request {
    /// The template gets only a PID namespace and a socket. All that is the task's goes through that socket to the fork.
    pub(super) fn send(errand: &Errand) -> nix::Result<Self> {
        let (processes, (ours, theirs)) = (namespace(c"/proc/self/ns/pid")?, socket::pair()?);
        socket::send(errand.template.channel, b".", [processes.as_fd(), theirs.as_fd()], [0; 2])?;
        Ok(Self(ours))
    }
}

impl Fork {
    pub(super) fn prepare(
        Request(socket): Request,
        setup: &Setup,
        errand: &Errand,
        command: &Command,
    ) -> Result<Self, Failure> {
        send_recipe(socket.as_fd(), setup, errand, command).during(Stage::Template)?;
        let mut answer = [[0; 8]; 2];
        let received = match next_event(setup, Some(&socket), Some(sys::now() + PATIENCE_NS))? {
            Event::Readable => socket::receive(socket.as_fd(), answer.as_flattened_mut()),
            Event::Deadline => Err(Errno::ETIMEDOUT),
            Event::Order(_) => return Err(Errno::EINTR).during(Stage::Supervise),
        };
        match (received.during(Stage::Template)?.0, answer.map(u64::from_ne_bytes)) {
            (16, [_, 0]) => {}
            (16, [stage, errno]) => {
                return Err(Errno::from_raw(errno as i32))
                    .during(Stage::from_number(stage).unwrap_or(Stage::Join));
            }
            _ => return Err(Errno::EPIPE).during(Stage::Template),
        }
        let mut pid = Err(Errno::ECHILD);
        sweep::each_child(|child| pid = Ok(child)).during(Stage::Supervise)?;
        let pid = pid.during(Stage::Template)?;
        if command.step.filter.is_some() {
            let listener = process::copy_descriptor(pid, LISTENER).during(Stage::TakeListener)?;
            setup.tell(Message::Here(Handle::Listener), Some(listener.as_fd())).during(Stage::Supervise)?;
        }
        Ok(Self { socket, pid })
    }

    pub(super) fn release(self, setup: &Setup) -> nix::Result<i32> {
        setup.tell(Message::Unexeced, None)?;
        socket::send(self.socket.as_fd(), b".", None, [0; 2]).map(|()| self.pid)
    }
}

fn namespace(path: &CStr) -> nix::Result<OwnedFd> {
    open(path, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())
}

fn send_recipe(fork: BorrowedFd, setup: &Setup, errand: &Errand, command: &Command) -> nix::Result<()> {
    let [net, ipc, uts, cgroup, mount] = JOINED.map(namespace);
    let joined = [net?, ipc?, uts?, cgroup?, mount?];
    let optional = [setup.ruleset, setup.cgroups[0], command.probe.map(|probe| probe.record.as_fd())];
    let given = joined.iter().map(AsFd::as_fd).chain(setup.stdio).chain(optional.into_iter().flatten());
    socket::send(fork, &errand.recipe, given, [0; 2])
}
