//! One running template. Dropping it ends it.

use crate::child::message::{Message, Order};
use crate::child::warm;
use crate::error::{Context, Error, Result};
use crate::job::Job;
use crate::launch::failure;
use crate::launch::input::shared_pipe;
use crate::launch::spawn::{self, Means, Spawned};
use crate::plan::Plan;
use crate::plan::invocation::Command;
use crate::probe::Probe;
use crate::sys::{self, fd};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const PATIENCE_S: u64 = 300;

pub(in crate::launch) struct Template {
    _sandbox: Spawned,
    channel: OwnedFd,
    namespaces: [File; 2],
    /// The top-level names in `sys.modules`.
    pub(super) modules: HashSet<String>,
}

impl Template {
    pub(super) fn start(plan: &Plan, job: &Job, interrupt: Option<BorrowedFd>) -> Result<Self> {
        let invocation = plan.invocation(job)?;
        let (channel, theirs) = sys::socket::pair().cannot("create a socket")?;
        let (output, writer) = shared_pipe().cannot("create a pipe")?;
        let sandbox =
            spawn::spawn(plan, &invocation, Means::of([theirs.as_fd(), writer.as_fd(), writer.as_fd()]))?;
        drop((theirs, writer));
        // Once init has its first order, it closes itself to this.
        let open = |kind| {
            File::open(format!("/proc/{}/ns/{kind}", sandbox.init.pid))
                .cannot("open the template's namespaces")
        };
        let namespaces = [open("user")?, open("pid")?];
        let _ = Order::Proceed.send(sandbox.control.as_fd());

        let mut said = Vec::new();
        let names = await_ready(channel.as_fd(), &output, &mut said, interrupt);
        let mut messages = std::iter::from_fn(|| Message::receive(sandbox.control.as_fd()).ok());
        if let Some(failure) =
            messages.find_map(
                |(message, _)| if let Message::Failed(failure) = message { Some(failure) } else { None },
            )
        {
            return Err(failure::of_setup(failure, plan, &invocation.commands[0]));
        }
        let cause = match names {
            Ok(names) if !names.is_empty() => {
                let modules = String::from_utf8_lossy(&names).split(' ').map(str::to_owned).collect();
                return Ok(Self { _sandbox: sandbox, channel, namespaces, modules });
            }
            Ok(_) => {
                String::from_utf8_lossy(&said).lines().last().unwrap_or("it ended without a word").to_owned()
            }
            Err(Errno::ETIMEDOUT) => format!("its imports took more than {PATIENCE_S} s"),
            Err(errno) => errno.desc().to_owned(),
        };
        Err(Error::input(format!("cannot start Python warm: {cause}; change run.preload, or start it cold")))
    }

    /// After its first message it says nothing, so only its end makes the channel readable.
    pub(in crate::launch) fn is_alive(&self) -> bool {
        !fd::is_readable(self.channel.as_fd())
    }

    /// For one that has stopped answering.
    pub(in crate::launch) fn retire(&self) {
        use std::os::fd::AsRawFd;
        let _ = nix::sys::socket::shutdown(self.channel.as_raw_fd(), nix::sys::socket::Shutdown::Both);
    }

    pub(in crate::launch) fn errand(
        &self,
        plan: &Plan,
        command: &Command,
        job: &Job,
    ) -> Result<warm::Errand<'_>> {
        command.probe.map(Probe::spell_out).transpose().cannot("write down the probe")?;
        let template = warm::Template {
            channel: self.channel.as_fd(),
            namespaces: self.namespaces.each_ref().map(AsFd::as_fd),
        };
        Ok(warm::Errand { template, recipe: super::recipe::write(plan, command, job)? })
    }
}

/// The template's first message, which is empty if it has ended instead. `said` gets the end of what it printed.
fn await_ready(
    channel: BorrowedFd,
    output: &OwnedFd,
    said: &mut Vec<u8>,
    interrupt: Option<BorrowedFd>,
) -> nix::Result<Vec<u8>> {
    const MOST_BYTES: usize = 128 << 10;
    let (deadline, mut output) = (sys::now() + PATIENCE_S * 1_000_000_000, Some(output.as_fd()));
    while sys::now() < deadline {
        let mut watched = [Some(channel), output, interrupt]
            .map(|fd| PollFd::new(fd.unwrap_or(channel), PollFlags::POLLIN));
        let _ = poll(&mut watched, 1000u16);
        if interrupt.is_some_and(fd::is_readable) {
            return Err(Errno::EINTR);
        }
        if let Some(pipe) = output.filter(|pipe| fd::is_readable(*pipe)) {
            let piece = fd::read_up_to(pipe, MOST_BYTES)?;
            output.take_if(|_| piece.is_empty());
            said.extend(piece);
            said.drain(..said.len().saturating_sub(4096));
        } else if fd::is_readable(channel) {
            return fd::read_up_to(channel, MOST_BYTES);
        }
    }
    Err(Errno::ETIMEDOUT)
}
