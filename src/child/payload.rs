//! The process that becomes the program. It gives up one thing after another, then execs.

use super::message::{During, Failure, Handle, Message, Stage};
use super::probe::{self, Context, Record};
use super::{CArray, Prepared, Setup};
use crate::plan::invocation::Command;
use crate::plan::layers::Layer;
use crate::plan::{Plan, Step};
use crate::probe::Probe;
use crate::sys::{self, identity, process, syscall};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::resource::setrlimit;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setpgid};
use std::convert::Infallible;
use std::os::fd::{AsFd, AsRawFd, RawFd};

pub(super) fn main(prepared: &Prepared, command: &Command, argv: &CArray) -> ! {
    let setup = prepared.setup;
    let failure = match command.probe {
        None => restrict(setup, command)
            .err()
            .unwrap_or_else(|| exec(setup.plan, command, argv, &prepared.environment)),
        Some(probe) => {
            let Err(failure) = run_probe(setup, command, probe);
            failure
        }
    };
    let _ = setup.tell(Message::Failed(failure), None);
    let [low, high] = setup.plan.key.0;
    // SAFETY: ends the process.
    let _ = unsafe { syscall!(SYS_exit_group, 125, 0, 0, 0, low, high) };
    process::exit(125)
}

/// Does by hand what an exec would have done to this process, and then runs the probe in it.
fn run_probe(setup: &Setup, command: &Command, probe: &Probe) -> Result<Infallible, Failure> {
    let record = Record::map(Some(probe.record.as_fd())).during(Stage::Descriptors)?;
    prctl::set_dumpable(true).during(Stage::Privileges)?;
    let listener = restrict(setup, command)?;
    setup.tell(Message::Unexeced, None).during(Stage::Supervise)?;
    let key = setup.plan.key.0;
    if setup.plan.lifted.keeps(Layer::Descriptors) {
        // Only those that close on exec are left: the control socket and the listener.
        for descriptor in listener.into_iter().chain([setup.control.as_raw_fd()]) {
            // SAFETY: neither is used again.
            unsafe { syscall!(SYS_close_range, descriptor, descriptor, 0, 0, key[0], key[1]) }
                .during(Stage::Descriptors)?;
        }
    }
    probe::run(&probe.ops, Context { record, environment: setup.environment, key, before_exec: || () });
    probe::exit(key)
}

/// Returns the number of the filter's listener, which is still open.
fn restrict(setup: &Setup, command: &Command) -> Result<Option<RawFd>, Failure> {
    let (plan, step) = (setup.plan, command.step);
    let keeps = |layer: Layer| plan.lifted.keeps(layer);
    // Out of init's process group, so that the program's `kill(0)` reaches only its own.
    setpgid(Pid::from_raw(0), Pid::from_raw(0)).during(Stage::Session)?;
    if let Some(members) = setup.cgroups[usize::from(step.is_compile)] {
        nix::unistd::write(members, b"0").during(Stage::Cgroup)?;
    }
    connect_stdio(setup, step).during(Stage::Descriptors)?;
    for limit in &step.backstops.rlimits {
        setrlimit(limit.resource, limit.soft, limit.hard).during(Stage::Limits)?;
    }
    // Huge pages would make memory use depend on the host, and grow faster than it can be watched.
    prctl::set_thp_disable(true).during(Stage::Limits)?;

    if plan.needs_own_keyring(step) {
        identity::leave_session_keyring().during(Stage::Privileges)?;
    }
    if plan.is_template {
        identity::keep_only_setns().during(Stage::Privileges)?;
    } else if keeps(Layer::Capabilities) && !plan.passes_modes() {
        identity::drop_capabilities().during(Stage::Privileges)?;
    }
    if !plan.has(CloneFlags::CLONE_NEWPID) {
        prctl::set_pdeathsig(Signal::SIGKILL).during(Stage::Session)?;
    }
    if keeps(Layer::NoNewPrivileges) {
        prctl::set_no_new_privs().during(Stage::Privileges)?;
    }
    if let Some(gate) = setup.gate {
        prctl::set_dumpable(true).during(Stage::Privileges)?;
        setup.tell(Message::AwaitingTracer, None).during(Stage::Supervise)?;
        nix::unistd::read(gate, &mut [0]).during(Stage::Supervise)?;
    }
    if let Some(ruleset) = setup.ruleset {
        if let Some(confinement) = &plan.confinement {
            // A rule names an inode, so only this first process gets its folder of /proc.
            let own = open(c"/proc/self", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
                .during(Stage::Landlock)?;
            sys::landlock::allow_beneath(ruleset, own.as_fd(), confinement.proc_rights)
                .during(Stage::Landlock)?;
        }
        sys::landlock::restrict_self(ruleset).during(Stage::Landlock)?;
    }
    // The control socket, and the listener after it, close on exec.
    if keeps(Layer::Descriptors) {
        sys::fd::close_all_but(&[0, 1, 2, setup.control.as_raw_fd()]).during(Stage::Descriptors)?;
    }
    SigSet::empty().thread_set_mask().during(Stage::Session)?;

    // From here on, only calls that carry the launcher's key are sure to be allowed.
    if let Some(filter) = &command.dry_filter {
        sys::seccomp::install(filter, false, [0; 2]).during(Stage::Seccomp)?;
    }
    let install = |filter| sys::seccomp::install(filter, plan.has_listener, plan.key.0);
    let stage = if plan.has_listener { Stage::Listener } else { Stage::Seccomp };
    let listener = step
        .filter
        .as_deref()
        .map(install)
        .transpose()
        .during(stage)?
        .flatten()
        .map(std::mem::ManuallyDrop::new);
    if let Some(listener) = &listener {
        setup.tell(Message::Here(Handle::Listener), Some(listener.as_fd())).during(Stage::Seccomp)?;
    }
    let ([low, high], open_files) = (plan.key.0, [step.backstops.open_files; 2]);
    // SAFETY: the kernel reads a soft and a hard limit.
    let limited =
        unsafe { syscall!(SYS_prlimit64, 0, libc::RLIMIT_NOFILE, open_files.as_ptr(), 0, low, high) };
    limited.map(|_| listener.map(|listener| listener.as_raw_fd())).during(Stage::Limits)
}

fn connect_stdio(setup: &Setup, step: &Step) -> nix::Result<()> {
    let [stdin, stdout, stderr] = setup.stdio;
    if step.is_compile {
        // A compiler must not use up the program's input, or add to its output.
        let at_its_end = nix::unistd::pipe()?.0;
        dup2_stdin(sys::fd::above_stdio(at_its_end)?)?;
        dup2_stdout(stderr)?;
    } else {
        dup2_stdin(stdin)?;
        dup2_stdout(stdout)?;
    }
    dup2_stderr(stderr)
}

/// Tries each candidate as `execvp` does. Returns only if none could be executed.
fn exec(plan: &Plan, command: &Command, argv: &CArray, environment: &CArray) -> Failure {
    let [low, high] = plan.key.0;
    let mut failure = Failure { stage: Stage::Exec, index: 0, errno: Errno::ENOENT };
    for (index, path) in command.candidates.iter().enumerate() {
        // SAFETY: the path is a C string, and both arrays hold C strings and end in a null.
        match unsafe {
            syscall!(SYS_execve, path.as_ptr(), argv.0.as_ptr(), environment.0.as_ptr(), 0, low, high)
        } {
            Ok(_) | Err(Errno::ENOENT | Errno::ENOTDIR) => {}
            Err(errno) => failure = Failure { stage: Stage::Exec, index, errno },
        }
    }
    failure
}
