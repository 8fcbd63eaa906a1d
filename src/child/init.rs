//! The sandbox's first process: sets it up, starts each step, and leaves nothing behind.

use super::message::{During, Failure, Handle, Message, Order, Stage};
use super::scratch::{self, Scratch};
use super::{CArray, Lifetime, Prepared, Setup, network, payload, root, sweep, warm};
use crate::plan::invocation::Command;
use crate::plan::layers::Layer;
use crate::plan::{HOST_NAME, INNER_USER, Plan};
use crate::sys::process::{self, Ending};
use crate::sys::{self, identity, syscall, writes::Writes};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::resource::{Resource, UsageWho, getrusage, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};
use nix::sys::time::TimeValLike;
use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

pub(super) fn main(prepared: &Prepared, trees: &mut [Option<OwnedFd>]) -> i32 {
    let setup = prepared.setup;
    let result = set_up(prepared, trees).and_then(|ready| {
        let result = run_steps(prepared, &ready);
        sweep::end_all_processes(setup.plan);
        result
    });
    if let (Some(path), Lifetime::OneRun) = (setup.host_scratch, setup.scratch) {
        // The supervisor measures the folder once more, then hangs up.
        while result.is_ok() && next_event(setup, None, None).is_ok() {}
        let _ = scratch::remove_tree(path);
    }
    match result {
        Ok(()) => 0,
        Err(failure) => setup.tell(Message::Failed(failure), None).map_or(2, |()| 1),
    }
}

struct Ready {
    /// Readable when a child has ended.
    children: OwnedFd,
    scratch: Scratch,
    fork: Cell<Option<warm::Request>>,
    /// Init's own /proc/PID/io, to which each child that it reaps is added.
    writes: Option<OwnedFd>,
    /// The most bytes that one reaped process of this step has had resident.
    largest_resident: Cell<u64>,
}

impl Ready {
    fn note_resident(&self, bytes: u64) {
        self.largest_resident.set(self.largest_resident.get().max(bytes));
    }

    fn end_all_processes(&self, plan: &Plan) {
        self.note_resident(sweep::end_all_processes(plan));
    }

    fn tell_writes(&self, setup: &Setup) -> Result<(), Failure> {
        let tell = |file: &OwnedFd| setup.tell(Message::Reaped(Writes::read(file.as_fd())?), None);
        self.writes.as_ref().map_or(Ok(()), tell).during(Stage::Supervise)
    }
}

fn set_up(prepared: &Prepared, trees: &mut [Option<OwnedFd>]) -> Result<Ready, Failure> {
    let (setup, plan) = (prepared.setup, prepared.setup.plan);
    if plan.lifted.keeps(Layer::Descriptors) {
        sys::fd::close_all_but(&prepared.kept).during(Stage::Descriptors)?;
    }
    let ready = network::enter_after(plan, || {
        let fork = setup.warm.as_ref().map(warm::Request::send).transpose().during(Stage::Template)?.into();
        let children = become_init(plan)?;
        // Once init has closed itself to others, it could not open this either.
        let open_writes = || open(c"/proc/self/io", OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty()).ok();
        let writes = plan.writes_to_host().then(open_writes).flatten();
        // Grants are opened while init is still the caller, who can enter a 0700 home.
        root::open_grants(plan, trees)?;
        expect(setup, Order::Proceed)?;
        change_user(setup).during(Stage::Identity)?;
        Ok(Ready {
            children,
            scratch: root::enter(setup, trees)?,
            fork,
            writes,
            largest_resident: Cell::new(0),
        })
    })?;
    root::finish_proc(plan)?;
    network::open_door_to_proxy(setup).during(Stage::Proxy)?;
    ready.scratch.place_files(setup.invocation).during(Stage::Script)?;
    share_sysv_tables(setup).during(Stage::Proc)?;
    Ok(ready)
}

fn become_init(plan: &Plan) -> Result<OwnedFd, Failure> {
    // SAFETY: this is a fork.
    plan.secret_variables.iter().for_each(|name| unsafe { sys::environment::wipe(name) });
    let most_descriptors = plan.host.hard_limit(Resource::RLIMIT_NOFILE);
    setrlimit(Resource::RLIMIT_NOFILE, most_descriptors, most_descriptors).during(Stage::Descriptors)?;

    // A session of its own has no terminal, and is out of reach of a kill aimed at the caller's group.
    if plan.lifted.keeps(Layer::Session) {
        nix::unistd::setsid().during(Stage::Session)?;
    }
    prctl::set_name(c"sandbox-init").during(Stage::Session)?;
    prctl::set_child_subreaper(true).during(Stage::Session)?;
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    if plan.has(CloneFlags::CLONE_NEWUTS) {
        nix::unistd::sethostname(HOST_NAME).during(Stage::HostName)?;
    }
    // Signals stay blocked in init. An inherited SIG_IGN for SIGCHLD would lose every exit status.
    sys::signals::reset_actions();
    sys::signals::descriptor_for(&Signal::SIGCHLD.into()).during(Stage::Session)
}

fn change_user(Setup { plan, .. }: &Setup) -> nix::Result<()> {
    if plan.host.is_root {
        identity::drop_supplementary_groups()?;
    }
    match plan.has(CloneFlags::CLONE_NEWUSER) {
        true => identity::become_user(INNER_USER)?,
        false if plan.passes_modes() => identity::become_user_past_modes(plan.outer_user)?,
        false => identity::become_user(plan.outer_user)?,
    }
    // Init is a copy of the caller, environment and all. This closes its memory to the program.
    // Landlock does the same for a confined run, whose supervisor may be under a /proc that hides the undumpable.
    prctl::set_dumpable(plan.confinement.is_some() && plan.landlock_abi.is_some() && !plan.host.is_root)
}

/// These files describe the IPC namespace of whoever opens them.
fn share_sysv_tables(setup: &Setup) -> nix::Result<()> {
    for (syscall, path, handle) in [
        ("shmget", c"/proc/sysvipc/shm", Handle::SysvMemory),
        ("msgget", c"/proc/sysvipc/msg", Handle::SysvQueues),
        ("semget", c"/proc/sysvipc/sem", Handle::SysvSemaphores),
    ] {
        if setup.plan.has(CloneFlags::CLONE_NEWIPC) && setup.plan.may_call(syscall) {
            let table = open(path, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?;
            setup.tell(Message::Here(handle), Some(table.as_fd()))?;
        }
    }
    Ok(())
}

fn run_steps(prepared: &Prepared, ready: &Ready) -> Result<(), Failure> {
    let (setup, Ready { children, scratch, fork, .. }) = (prepared.setup, ready);
    let tell = |message: Message| setup.tell(message, None).during(Stage::Supervise);
    for (index, (command, argv)) in setup.invocation.commands.iter().zip(&prepared.arguments).enumerate() {
        if index > 0 {
            expect(setup, Order::Proceed)?;
        }
        let backstops = &command.step.backstops;
        let (scratch_bytes, scratch_files) = scratch.resize(setup, backstops).during(Stage::SizeScratch)?;
        ready.tell_writes(setup)?;
        let prepare = |(request, errand)| warm::Fork::prepare(request, setup, errand, command);
        let fork = fork.take().zip(setup.warm.as_ref()).map(prepare).transpose()?;
        let started = sys::now();
        tell(Message::Started { at: started, scratch_bytes, scratch_files })?;
        let payload = fork.map_or_else(|| start(prepared, command, argv), |fork| fork.release(setup));
        let payload = payload.during(Stage::Fork)?;
        if setup.plan.is_template {
            return hold(setup, children);
        }
        let mut deadline = started + backstops.deadline_ms * 1_000_000;
        if let Some(ending) = wait_for(setup, ready, payload, &mut deadline)? {
            let at = sys::now();
            // After a plain success there is nothing to look at, and no reason to wait for the supervisor.
            let is_tidy = ending == Ending::Exited(0) && sweep::is_only_child(payload);
            tell(Message::Exited { at, ending, is_tidy })?;
            if !is_tidy {
                await_sweep(setup, ready, deadline)?;
            }
        }
        ready.end_all_processes(setup.plan);
        ready.tell_writes(setup)?;
        tell(usage(ready.largest_resident.take()).during(Stage::Supervise)?)?;
    }
    Ok(())
}

fn start(prepared: &Prepared, command: &Command, argv: &CArray) -> nix::Result<i32> {
    let become_program = || payload::main(prepared, command, argv);
    // SAFETY: the payload keeps this module's rules. Where it shares init's memory, init sleeps until
    // it has execed or exited; a probe never execs, and a tracer must not see init, so those get a copy.
    unsafe {
        if command.probe.is_none() && prepared.setup.gate.is_none() {
            return process::spawn_sharing_memory(libc::CLONE_VFORK | libc::SIGCHLD, &become_program);
        }
        match syscall!(SYS_clone, libc::SIGCHLD, 0, 0, 0, 0)? {
            0 => process::exit(become_program()),
            pid => Ok(pid as i32),
        }
    }
}

/// Tasks live in namespaces below a template's, so its init outlasts the template itself.
fn hold(setup: &Setup, children: &OwnedFd) -> Result<(), Failure> {
    let _ = sys::fd::close_all_but(&sorted([setup.control, setup.supervisor, children.as_fd()]));
    loop {
        next_event(setup, Some(children), None)?;
        sys::signals::take(children);
        while let Ok(Some(_)) = process::wait(libc::P_ALL, 0, libc::WEXITED | libc::WNOHANG) {}
    }
}

fn sorted(descriptors: [BorrowedFd; 3]) -> [RawFd; 3] {
    let mut numbers = descriptors.map(|descriptor| descriptor.as_raw_fd());
    numbers.sort_unstable();
    numbers
}

/// Reaps orphans until the payload ends, or until the supervisor orders a sweep (`None`).
fn wait_for(
    setup: &Setup,
    ready: &Ready,
    payload: i32,
    deadline: &mut u64,
) -> Result<Option<Ending>, Failure> {
    let children = &ready.children;
    loop {
        match next_event(setup, Some(children), Some(*deadline))? {
            Event::Order(order) if order == Order::Pause as u8 => {
                let since = sys::now();
                match next_event(setup, None, None)? {
                    Event::Order(order) if order == Order::Resume as u8 => *deadline += sys::now() - since,
                    _ => return Ok(None),
                }
            }
            Event::Order(_) => return Ok(None),
            Event::Deadline => {
                ready.end_all_processes(setup.plan);
                return Ok(Some(Ending::Signalled(libc::SIGKILL)));
            }
            Event::Readable => drop(sys::signals::take(children)),
        }
        // The payload stays unreaped, so that the supervisor's last look still counts it.
        let peek = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        while let Some(child) = process::wait(libc::P_ALL, 0, peek).during(Stage::Supervise)? {
            if child.pid == payload {
                return Ok(Some(child.ending));
            }
            process::wait(libc::P_PID, child.pid, libc::WEXITED).during(Stage::Supervise)?;
            ready.note_resident(child.largest_resident);
            // Waiting for a supervisor that is stopped would miss the deadline. The next word includes this one.
            if poll(&mut [PollFd::new(setup.control, PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(1) {
                ready.tell_writes(setup)?;
            }
        }
    }
}

/// What the payload left running gets no more time than the payload had.
fn await_sweep(setup: &Setup, ready: &Ready, deadline: u64) -> Result<(), Failure> {
    if next_order(setup, Some(deadline))?.is_none() {
        ready.end_all_processes(setup.plan);
        expect(setup, Order::Sweep)?;
    }
    Ok(())
}

pub(super) enum Event {
    Order(u8),
    Readable,
    Deadline,
}

fn expect(setup: &Setup, order: Order) -> Result<(), Failure> {
    (next_order(setup, None)? == Some(order as u8))
        .then_some(())
        .ok_or(Errno::EPROTO)
        .during(Stage::Supervise)
}

/// `None` at the deadline. A pause that has come too late for its step is passed over.
fn next_order(setup: &Setup, deadline: Option<u64>) -> Result<Option<u8>, Failure> {
    loop {
        match next_event(setup, None, deadline)? {
            Event::Order(order) if order == Order::Pause as u8 || order == Order::Resume as u8 => {}
            Event::Order(order) => return Ok(Some(order)),
            _ => return Ok(None),
        }
    }
}

/// Fails once the supervisor has died or hung up, which ends the sandbox.
pub(super) fn next_event(
    setup: &Setup,
    also: Option<&OwnedFd>,
    deadline: Option<u64>,
) -> Result<Event, Failure> {
    let third = also.map_or(setup.control, AsFd::as_fd);
    loop {
        let left_ms = deadline.map(|deadline| deadline.saturating_sub(sys::now()).div_ceil(1_000_000));
        if left_ms == Some(0) {
            return Ok(Event::Deadline);
        }
        let timeout = left_ms.map_or(PollTimeout::NONE, |ms| ms.try_into().unwrap_or(PollTimeout::MAX));
        let mut watched =
            [setup.supervisor, setup.control, third].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut watched, timeout) {
            Err(Errno::EINTR) => continue,
            result => result.during(Stage::Supervise)?,
        };
        let mut order = [0];
        return match watched.map(|fd| fd.any() != Some(false)) {
            [true, ..] => Err(Errno::EPIPE).during(Stage::Supervise),
            [_, true, _] => match nix::unistd::read(setup.control, &mut order) {
                Ok(1) => Ok(Event::Order(order[0])),
                _ => Err(Errno::EPIPE).during(Stage::Supervise),
            },
            [_, _, true] if also.is_some() => Ok(Event::Readable),
            _ => continue,
        };
    }
}

fn usage(largest_resident: u64) -> nix::Result<Message> {
    let (children, init) = (getrusage(UsageWho::RUSAGE_CHILDREN)?, getrusage(UsageWho::RUSAGE_SELF)?);
    // A payload's mark starts at init's, since it has init's memory until it execs.
    let is_the_programs = largest_resident > init.max_rss() as u64 * 1024;
    Ok(Message::Swept {
        cpu_us: (children.user_time() + children.system_time()).num_microseconds() as u64,
        faults: (children.minor_page_faults() + children.major_page_faults()) as u64,
        largest_resident: if is_the_programs { largest_resident } else { 0 },
    })
}
