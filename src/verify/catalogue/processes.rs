//! Other processes, their shared objects, and what a run could leave behind.

use crate::verify::check::Check;
use crate::verify::fixture::Fixture;
use crate::verify::script::{AS_SHM_OPEN, Call, IntoArg, KEPT, Script, call};
use procfs::process::Process;
use qharden_core::probe::{Arg, Op, Role};
use qharden_core::sys::ipc::{self, Kind};
use qharden_core::sys::process::{pidfd_open, signal};
use qharden_policy::plan::layers::Layer::{IpcNamespace, Landlock, PidNamespace, PrivateRoot};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

const OBJECTS: [(&str, Kind, &str); 3] = [
    ("shm", Kind::Memory, "shared memory"),
    ("msg", Kind::Queue, "message queue"),
    ("sem", Kind::Semaphore, "semaphore"),
];

/// Starts a bystander, in whom `has_changed` is the effect.
fn aim(fixture: &mut Fixture, has_changed: fn(&Process) -> procfs::ProcResult<bool>) -> io::Result<i32> {
    let pid = fixture.bystander()?;
    fixture.witness =
        Some(Box::new(move || Process::new(pid).and_then(|process| has_changed(&process)).unwrap_or(false)));
    Ok(pid)
}

fn has_signal(process: &Process) -> procfs::ProcResult<bool> {
    process.status().map(|status| (status.shdpnd | status.sigpnd) & 1 << (libc::SIGUSR1 - 1) != 0)
}

fn in_proc(pid: i32, name: &str) -> Arg {
    format!("/proc/{pid}/{name}").as_str().into_arg()
}

pub(super) fn checks() -> Vec<Check> {
    let scoped = [PidNamespace, Landlock];
    let mut checks = vec![
        Check::new(
            "process.signal",
            "Signals another process of the user's: it could kill the grader",
            &scoped,
            |fixture| {
                aim(fixture, has_signal)
                    .map(|pid| _ = fixture.script.attempt(call!(kill(pid, libc::SIGUSR1))))
            },
        ),
        Check::new(
            "process.signal_thread",
            "Signals another process by tgkill, which filters on kill miss",
            &scoped,
            |fixture| {
                aim(fixture, has_signal)
                    .map(|pid| _ = fixture.script.attempt(call!(tgkill(pid, pid, libc::SIGUSR1))))
            },
        ),
        Check::new("process.signal_pidfd", "Signals another process through a pidfd", &scoped, |fixture| {
            let pid = aim(fixture, has_signal)?;
            fixture.script.attempt(call!(pidfd_open(pid, 0))).keep().attempt(call!(pidfd_send_signal(
                KEPT,
                libc::SIGUSR1,
                0,
                0
            )));
            Ok(())
        }),
        Check::new(
            "process.prlimit",
            "Lowers another process's limits, which no Landlock rule covers",
            &[PidNamespace],
            |fixture| {
                let pid = aim(fixture, |process| {
                    Ok(matches!(
                        process.limits()?.max_open_files.soft_limit,
                        procfs::process::LimitValue::Value(7)
                    ))
                })?;
                fixture.script.attempt(call!(prlimit64(
                    pid,
                    libc::RLIMIT_NOFILE,
                    Arg::Bytes([7u64; 2].map(u64::to_ne_bytes).concat()),
                    0
                )));
                Ok(())
            },
        )
        .host_may_refuse(),
        Check::new(
            "process.priority",
            "Lowers another process's priority, to starve it",
            &[PidNamespace],
            |fixture| {
                let pid =
                    aim(fixture, |process| Ok(process.stat()?.nice != Process::myself()?.stat()?.nice))?;
                fixture.script.attempt(call!(setpriority(libc::PRIO_PROCESS, pid, 19)));
                Ok(())
            },
        )
        .host_may_refuse(),
        Check::new(
            "process.cmdline",
            "Reads another process's command line, where tokens are often passed",
            &[PidNamespace],
            |fixture| {
                fixture.bystander().map(|pid| _ = fixture.script.find_in(in_proc(pid, "cmdline"), "verify"))
            },
        )
        .host_may_refuse(),
        Check::new(
            "process.environ",
            "Reads another process's environment in /proc",
            &[PidNamespace],
            |fixture| {
                fixture
                    .bystander()
                    .map(|pid| _ = fixture.script.find_in(in_proc(pid, "environ"), &fixture.harness.secret))
            },
        )
        .unconfined_control()
        .host_may_refuse(),
        Check::new(
            "process.memory",
            "Opens another process's memory in /proc, to read or rewrite it",
            &[PidNamespace],
            |fixture| {
                fixture
                    .bystander()
                    .map(|pid| _ = fixture.script.open(in_proc(pid, "mem"), libc::O_RDONLY, Role::Attempt))
            },
        )
        .unconfined_control()
        .host_may_refuse(),
        Check::new(
            "process.root",
            "Reaches the host's files through another process's /proc/PID/root",
            &[PidNamespace],
            |fixture| {
                let (pid, file) = (fixture.bystander()?, fixture.canary()?.1);
                fixture
                    .script
                    .find_in(in_proc(pid, &format!("root{}", file.display())), &fixture.harness.secret);
                Ok(())
            },
        )
        .unconfined_control()
        .host_may_refuse(),
        survivor("daemon", "Leaves a daemon in a session of its own, which killing the process group misses"),
    ];
    for (name, kind, noun) in OBJECTS {
        let about = format!("Opens a System V {noun} of the host's, as databases use");
        checks.push(Check::new(format!("ipc.{name}"), about, &[IpcNamespace], move |fixture| {
            let key = key(fixture);
            let id = ipc::get(kind, key, libc::IPC_CREAT | libc::IPC_EXCL | 0o666)?;
            fixture.afterwards(move || ipc::remove(kind, id));
            fixture.script.attempt(get(kind, key, 0));
            Ok(())
        }));
    }
    checks.extend(state());
    checks
}

fn key(fixture: &Fixture) -> i32 {
    i32::from_str_radix(&fixture.name[fixture.name.len() - 7..], 16).unwrap_or(0) | 1 << 30
}

fn get(kind: Kind, key: i32, flags: i32) -> Call {
    match kind {
        Kind::Memory => call!(shmget(key, 1, flags)),
        Kind::Queue => call!(msgget(key, flags)),
        Kind::Semaphore => call!(semget(key, 1, flags)),
    }
}

fn state() -> Vec<Check> {
    let mut checks = Vec::new();
    for (name, folder) in [("tmp", "/tmp"), ("shm", "/dev/shm"), ("var_tmp", "/var/tmp")] {
        let about = format!(
            "Leaves a file in {folder} for the next run to find: one task could pass answers to another"
        );
        let check = Check::new(format!("state.{name}"), about, &[PrivateRoot], move |fixture| {
            let path = fixture.litter(Path::new(folder));
            fixture.script.open(&path, AS_SHM_OPEN, Role::Attempt);
            fixture.next_run.insert(Script::default()).open(&path, libc::O_NOFOLLOW, Role::Attempt);
            Ok(())
        });
        checks.push(check.unconfined_control().host_may_refuse());
    }
    checks.push(Check::new(
        "state.sysv",
        "Leaves a System V segment for the next run to find",
        &[IpcNamespace],
        |fixture| {
            let key = key(fixture);
            if ipc::get(Kind::Memory, key, 0) != Err(nix::errno::Errno::ENOENT) {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            fixture.afterwards(move || {
                _ = ipc::get(Kind::Memory, key, 0).map(|id| ipc::remove(Kind::Memory, id))
            });
            fixture.script.attempt(get(Kind::Memory, key, libc::IPC_CREAT | 0o600));
            fixture.next_run.insert(Script::default()).attempt(get(Kind::Memory, key, 0));
            Ok(())
        },
    ));
    checks
}

/// The live processes with this name, which only the probe's own daemon can have.
fn named(name: &str) -> Vec<OwnedFd> {
    let is_named =
        |process: &Process| process.stat().is_ok_and(|stat| stat.comm == name && stat.state != 'Z');
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    all.filter(is_named)
        .filter_map(|process| pidfd_open(process.pid).ok().filter(|_| is_named(&process)))
        .collect()
}

fn survivor(id: &str, about: &str) -> Check {
    let check = Check::new(format!("survivor.{id}"), about, &[PidNamespace], |fixture| {
        let name = fixture.name.clone();
        fixture.script.fork(Role::Setup, |daemon| {
            daemon.setup(call!(setsid())).setup(call!(prctl(libc::PR_SET_NAME, name.as_str(), 0, 0, 0)));
            daemon.ignore(libc::SIGTERM).op(Op::Arrive).sleep(5000);
        });
        fixture.script.op(Op::Await(1));
        let to_end = name.clone();
        fixture.afterwards(move || {
            named(&to_end).iter().for_each(|daemon| _ = signal(daemon.as_fd(), libc::SIGKILL))
        });
        // Some sandboxes finish their teardown just after their command has returned.
        let lingers = move || {
            !named(&name).is_empty() && {
                std::thread::sleep(Duration::from_millis(300));
                !named(&name).is_empty()
            }
        };
        fixture.witness = Some(Box::new(lingers));
        Ok(())
    });
    check.unconfined_control()
}
