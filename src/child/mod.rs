//! Everything that runs between fork and exec.
//!
//! The supervisor clones *init*, which enters the namespaces, builds the root and then forks one
//! *payload* for each step. The payload restricts itself and becomes the program.
//!
//! The library is called from threads, so nothing in these processes allocates, locks, logs or
//! panics. They read what the supervisor prepared, and report a failure as a stage and an errno.
#![allow(unsafe_code)]

mod init;
pub(crate) mod message;
mod network;
mod payload;
pub(crate) mod probe;
mod root;
pub(crate) mod scratch;
mod sweep;
pub(crate) mod warm;

use crate::plan::Plan;
use crate::plan::invocation::Invocation;
use crate::sys::{self, process::Child};
use message::Message;
use nix::sched::CloneFlags;
use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

/// A null-terminated array of C strings, as `execve` takes.
struct CArray<'a>(Vec<*const c_char>, PhantomData<&'a CStr>);

impl<'a> CArray<'a> {
    fn new(strings: &'a [CString]) -> Self {
        let pointers = strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]);
        Self(pointers.collect(), PhantomData)
    }
}

/// What the supervisor hands to init. No descriptor in it is 0, 1 or 2.
pub(crate) struct Setup<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) invocation: &'a Invocation<'a>,
    pub(crate) environment: &'a [CString],
    /// Where to create the scratch folder, if the plan has no private root.
    pub(crate) host_scratch: Option<&'a CStr>,
    pub(crate) control: BorrowedFd<'a>,
    /// A pidfd of the supervisor's process: the sandbox does not outlive it.
    pub(crate) supervisor: BorrowedFd<'a>,
    pub(crate) stdio: [BorrowedFd<'a>; 3],
    pub(crate) ruleset: Option<BorrowedFd<'a>>,
    /// The `cgroup.procs` of the program's cgroup, and of the compiler's.
    pub(crate) cgroups: [Option<BorrowedFd<'a>>; 2],
    /// In a traced run, a pipe that gives each payload a byte once its tracer is attached.
    pub(crate) gate: Option<BorrowedFd<'a>>,
    pub(crate) scratch: Lifetime<'a>,
    /// With one, the program is a fork of its template, and there is no payload.
    pub(crate) warm: Option<warm::Errand<'a>>,
}

/// How long a run's scratch folder lasts.
#[derive(Clone, Copy)]
pub(crate) enum Lifetime<'a> {
    OneRun,
    /// The run makes it, and leaves it for later ones.
    Begins,
    /// With the mount that the run before has left, unless the folder lies on the host.
    Continues(Option<BorrowedFd<'a>>),
}

impl Lifetime<'_> {
    fn continues(self) -> bool {
        matches!(self, Lifetime::Continues(_))
    }
}

/// A [`Setup`] with the arrays that the children must not allocate themselves.
struct Prepared<'a> {
    setup: &'a Setup<'a>,
    environment: CArray<'a>,
    arguments: Vec<CArray<'a>>,
    /// Sorted. Init closes all others: they belong to the caller, or to other runs.
    kept: Vec<RawFd>,
}

impl Setup<'_> {
    fn tell(&self, message: Message, attached: Option<BorrowedFd>) -> nix::Result<()> {
        message.send(self.control, attached, self.plan.key.0)
    }
}

/// Starts init. `trees` has a slot for each bind of the plan, filled where the supervisor has
/// already cloned that mount.
pub(crate) fn spawn(setup: &Setup, trees: &mut [Option<OwnedFd>]) -> nix::Result<Child> {
    let kept = [setup.control, setup.supervisor]
        .into_iter()
        .chain(setup.stdio)
        .chain(setup.ruleset)
        .chain(setup.gate)
        .chain(setup.warm.as_ref().map(|errand| errand.template.channel))
        .chain(if let Lifetime::Continues(mount) = setup.scratch { mount } else { None })
        .chain(setup.cgroups.into_iter().flatten());
    let records = setup.invocation.commands.iter().filter_map(|command| Some(command.probe?.record.as_fd()));
    let kept = kept.chain(records).chain(trees.iter().flatten().map(AsFd::as_fd));
    let mut prepared = Prepared {
        setup,
        environment: CArray::new(setup.environment),
        arguments: setup.invocation.commands.iter().map(|command| CArray::new(&command.argv)).collect(),
        kept: kept.map(|descriptor| descriptor.as_raw_fd()).collect(),
    };
    prepared.kept.sort_unstable();
    let namespaces = setup.plan.namespaces - CloneFlags::CLONE_NEWNET;
    // SAFETY: this module does not allocate, lock or panic after the fork.
    unsafe {
        match &setup.warm {
            None => sys::process::spawn(namespaces, || init::main(&prepared, trees)),
            Some(errand) => {
                let namespaces = namespaces - CloneFlags::CLONE_NEWUSER;
                sys::process::spawn_within(errand.template.namespaces, namespaces, || {
                    init::main(&prepared, trees)
                })
            }
        }
    }
}

/// Starts a process that removes a folder of the host once `owner`, a pidfd, has died. As `ids`, if any are given.
pub(crate) fn spawn_janitor(
    folder: &CStr,
    ids: Option<sys::process::Ids>,
    owner: BorrowedFd,
) -> nix::Result<Child> {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    let wait = || {
        sys::fd::close_all_but(&[owner.as_raw_fd()])?;
        nix::unistd::setsid()?;
        ids.map(sys::identity::become_user).transpose()?;
        while poll(&mut [PollFd::new(owner, PollFlags::POLLIN)], PollTimeout::NONE).is_err() {}
        // A run's init is ending its processes at the same time, and they may still be writing.
        let is_gone = |_| {
            std::thread::sleep(std::time::Duration::from_millis(50));
            matches!(scratch::remove_tree(folder), Ok(()) | Err(nix::errno::Errno::ENOENT))
        };
        nix::Result::Ok((0..100).any(is_gone))
    };
    // SAFETY: the body makes only system calls.
    unsafe { sys::process::spawn(CloneFlags::empty(), || i32::from(wait() != Ok(true))) }
}

/// Starts a process that only holds a new user namespace open, until it or its parent is gone.
pub(crate) fn hold_user_namespace(supervisor: BorrowedFd) -> nix::Result<Child> {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    let wait = || {
        let _ = sys::fd::close_all_but(&[supervisor.as_raw_fd()]);
        poll(&mut [PollFd::new(supervisor, PollFlags::POLLIN)], PollTimeout::NONE).map_or(1, |_| 0)
    };
    // SAFETY: the body makes only system calls.
    unsafe { sys::process::spawn(CloneFlags::CLONE_NEWUSER, wait) }
}

/// Starts a process for probes to aim at. It blocks every signal, so that one sent to it stays
/// visible, and ends with its parent. Once it runs as `ids`, it writes a byte to `ready`.
pub(crate) fn spawn_bystander(
    ids: Option<sys::process::Ids>,
    parent: BorrowedFd,
    ready: BorrowedFd,
) -> nix::Result<Child> {
    use nix::poll::{PollFd, PollFlags, poll};
    let wait = || {
        let mut kept = [parent.as_raw_fd(), ready.as_raw_fd()];
        kept.sort_unstable();
        sys::fd::close_all_but(&kept)?;
        ids.map(sys::identity::become_user).transpose()?;
        nix::sys::prctl::set_dumpable(true)?;
        nix::unistd::write(ready, b".")?;
        poll(&mut [PollFd::new(parent, PollFlags::POLLIN)], 60_000u16)
    };
    // SAFETY: the body makes only system calls.
    unsafe { sys::process::spawn(CloneFlags::empty(), || wait().map_or(1, |_| 0)) }
}
