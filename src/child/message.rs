//! What the supervisor and the sandbox's init say to each other.

use crate::sys::{self, process::Ending, writes::Writes};
use nix::errno::Errno;
use std::os::fd::{BorrowedFd, OwnedFd};

/// Declares an enum together with the list that turns a number back into a variant.
macro_rules! numbered {
    ($(#[$doc:meta])* $name:ident { $($variant:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name { $($variant),* }

        impl $name {
            pub(super) fn from_number(number: u64) -> Option<Self> {
                [$(Self::$variant),*].get(number as usize).copied()
            }
        }
    };
}

numbered! {
    /// The part of the set-up that failed.
    Stage {
        Descriptors, Session, Identity, OpenGrant, UseGrant, Root, Entry, Proc, Network, HostName,
        Scratch, Script, SizeScratch, Fork, Supervise, Limits, Privileges, Landlock, Listener, Seccomp, Cgroup, Exec, Proxy,
        Template, Join, TakeListener,
    }
}

numbered! {
    /// Something inside the sandbox that the supervisor measures or serves.
    Handle { Scratch, SharedMemory, SysvMemory, SysvQueues, SysvSemaphores, Listener, NextScratch, ScratchSettings }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    pub(crate) stage: Stage,
    /// Which grant or entry of the plan, where the stage has several.
    pub(crate) index: usize,
    pub(crate) errno: Errno,
}

pub(super) trait During<T>: Sized {
    fn during_item(self, stage: Stage, index: usize) -> Result<T, Failure>;

    fn during(self, stage: Stage) -> Result<T, Failure> {
        self.during_item(stage, 0)
    }
}

impl<T> During<T> for nix::Result<T> {
    fn during_item(self, stage: Stage, index: usize) -> Result<T, Failure> {
        self.map_err(|errno| Failure { stage, index, errno })
    }
}

/// From the sandbox to the supervisor. Times are [`sys::now`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    Failed(Failure),
    /// Comes with a descriptor.
    Here(Handle),
    /// A step begins, with this much already in the scratch folder.
    Started {
        at: u64,
        scratch_bytes: u64,
        scratch_files: u64,
    },
    /// Comes with the socket on which the proxy is to accept connections.
    ProxyDoor,
    /// A probe or a warm program begins, which is as good as an exec.
    Unexeced,
    AwaitingTracer,
    /// The step's first process has ended. Unless it succeeded and left nothing (`is_tidy`), init
    /// keeps all as it is, to be measured, until a sweep is ordered.
    Exited {
        at: u64,
        ending: Ending,
        is_tidy: bool,
    },
    /// What all the processes that init has reaped so far have written. Sent only where they can write to the host.
    Reaped(Writes),
    /// No process of the step is left.
    Swept {
        /// Of all steps so far, as is `faults`.
        cpu_us: u64,
        faults: u64,
        /// The kernel's high-water mark for one process of this step, or 0 if it cannot be told from init's own.
        largest_resident: u64,
    },
}

/// From the supervisor to init, one byte each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Order {
    /// Set up, or start the next step.
    Proceed = 1,
    /// End every process of the step.
    Sweep = 2,
    /// Count no time until the next order. Ignored unless a step is running.
    Pause = 3,
    Resume = 4,
}

type Words = [u64; 4];

impl Message {
    fn encode(self) -> Words {
        match self {
            Message::Failed(Failure { stage, index, errno }) => [0, stage as u64, index as u64, errno as u64],
            Message::Unexeced => [6, 0, 0, 0],
            Message::AwaitingTracer => [7, 0, 0, 0],
            Message::ProxyDoor => [8, 0, 0, 0],
            Message::Here(handle) => [1, handle as u64, 0, 0],
            Message::Started { at, scratch_bytes, scratch_files } => [2, at, scratch_bytes, scratch_files],
            Message::Exited { at, ending: Ending::Exited(code), is_tidy } => {
                [3, at, code as u64, is_tidy.into()]
            }
            Message::Exited { at, ending: Ending::Signalled(signal), .. } => [4, at, signal as u64, 0],
            Message::Swept { cpu_us, faults, largest_resident } => [5, cpu_us, faults, largest_resident],
            Message::Reaped(Writes { calls, passed, dirtied }) => [9, calls, passed, dirtied],
        }
    }

    fn decode([kind, a, b, c]: Words) -> Option<Self> {
        Some(match kind {
            0 => Message::Failed(Failure {
                stage: Stage::from_number(a)?,
                index: b as usize,
                errno: Errno::from_raw(c as i32),
            }),
            1 => Message::Here(Handle::from_number(a)?),
            2 => Message::Started { at: a, scratch_bytes: b, scratch_files: c },
            3 => Message::Exited { at: a, ending: Ending::Exited(b as i32), is_tidy: c != 0 },
            4 => Message::Exited { at: a, ending: Ending::Signalled(b as i32), is_tidy: false },
            5 => Message::Swept { cpu_us: a, faults: b, largest_resident: c },
            6 => Message::Unexeced,
            8 => Message::ProxyDoor,
            7 => Message::AwaitingTracer,
            9 => Message::Reaped(Writes { calls: a, passed: b, dirtied: c }),
            _ => return None,
        })
    }

    pub(super) fn send(
        self,
        socket: BorrowedFd,
        attached: Option<BorrowedFd>,
        key: [u64; 2],
    ) -> nix::Result<()> {
        sys::socket::send(socket, self.encode().map(u64::to_ne_bytes).as_flattened(), attached, key)
    }

    /// EAGAIN if none is waiting, and EPIPE once init is gone.
    pub(crate) fn receive(socket: BorrowedFd) -> nix::Result<(Self, Option<OwnedFd>)> {
        let mut bytes = [[0; 8]; 4];
        // ECONNRESET only says that init left an order unread. What it sent is still queued.
        let received = match sys::socket::receive(socket, bytes.as_flattened_mut()) {
            Err(Errno::ECONNRESET) => sys::socket::receive(socket, bytes.as_flattened_mut()),
            received => received,
        };
        match received? {
            (0, _) => Err(Errno::EPIPE),
            (_, attached) => {
                Ok((Self::decode(bytes.map(u64::from_ne_bytes)).ok_or(Errno::EBADMSG)?, attached))
            }
        }
    }
}

impl Order {
    pub(crate) fn send(self, socket: BorrowedFd) -> nix::Result<()> {
        sys::socket::send(socket, &[self as u8], None, [0; 2])
    }
}
