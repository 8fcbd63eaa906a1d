//! Holds a run's threads still with ptrace. Unlike SIGSTOP, that cannot be undone from inside, and no parent is told.

use super::proc;
use super::tree::{Process, Tree};
use crate::identity::attach_as;
use nix::Result;
use nix::errno::Errno;
use qharden_core::sys::{self, ptrace};
use qharden_policy::host::ProgramUser;
use qharden_policy::tables::Arch;
use std::collections::HashSet;
use std::sync::mpsc::channel;
use std::time::Duration;

const PATIENCE_NS: u64 = 2_000_000_000;

/// Calls `meanwhile` with the run frozen, or with the reason why it is not. If that returns false, the run is killed first.
pub(super) fn during(
    mut tree: Tree,
    user: Option<ProgramUser>,
    meanwhile: impl FnOnce(Result<()>) -> bool,
) -> Result<()> {
    let ((tell_frozen, frozen), (tell_verdict, verdict)) = (channel(), channel());
    // When a tracer exits, the kernel lets go of every thread, in whatever state.
    let tracer = move || {
        let _ = tell_frozen.send(freeze(&mut tree, user));
        if verdict.recv() != Ok(true) {
            tree.signal(libc::SIGKILL);
        }
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, tracer).map_err(|_| Errno::EAGAIN)?;
        let _ = tell_verdict.send(meanwhile(frozen.recv().unwrap_or(Err(Errno::ECHILD))));
        Ok(())
    })
}

/// A thread can be in the middle of starting another, and a process can hand over to a child and exit. So the run is
/// frozen only once two scans in a row have met the same threads, all at rest.
fn freeze(tree: &mut Tree, mut user: Option<ProgramUser>) -> Result<()> {
    let (began, mut held, mut at_rest) = (sys::now(), HashSet::new(), None);
    let mut all_held_at = 0;
    loop {
        tree.scan()?;
        let (mut met, mut trouble) = (Vec::new(), tree.has_missed_one.then_some(Errno::ETIMEDOUT));
        for process in &tree.processes {
            for thread in &process.thread_ids {
                let is_held = held.contains(thread) || attach_as(&mut user, || ptrace::hold(*thread)).is_ok();
                held.extend(is_held.then_some(*thread));
                met.push(*thread);
                match state(process, *thread)? {
                    Some('Z' | 'X') => {}
                    // The last pause's tracer may still be on its way out.
                    Some(_) if !is_held => trouble = Some(Errno::EPERM),
                    Some('t') => {}
                    Some('D') if starts_nothing(tree, process, *thread)? => {}
                    _ => trouble = trouble.or(Some(Errno::ETIMEDOUT)),
                }
            }
        }
        let waited = sys::now() - began;
        if trouble != Some(Errno::EPERM) {
            all_held_at = waited;
        }
        match trouble {
            None if at_rest.as_ref() == Some(&met) => return Ok(()),
            // Such a thread runs on, and nothing watches it meanwhile.
            Some(Errno::EPERM) if waited - all_held_at > PATIENCE_NS / 20 => return Err(Errno::EPERM),
            _ if waited > PATIENCE_NS => return Err(Errno::ETIMEDOUT),
            Some(_) => std::thread::sleep(Duration::from_micros(20)),
            None => {}
        }
        at_rest = trouble.is_none().then_some(met);
    }
}

fn state(process: &Process, thread: i32) -> Result<Option<char>> {
    let stat = proc::read(&process.folder, &format!("task/{thread}/stat"))?;
    Ok(stat.and_then(|stat| stat.rsplit_once(") ")?.1.chars().next()))
}

/// A thread that waits in the kernel stops only afterwards, which may be never: its vfork's child is held, or its call
/// waits for the supervisor.
fn starts_nothing(tree: &Tree, process: &Process, thread: i32) -> Result<bool> {
    let call =
        proc::read(&process.folder, &format!("task/{thread}/syscall")).ok().flatten().unwrap_or_default();
    let name = call.split(' ').next().and_then(|number| Arch::NATIVE.name(number.parse().ok()?));
    if name.is_some_and(|name| !name.contains("clone") && !name.contains("fork")) {
        return Ok(true);
    }
    let children = proc::read(&process.folder, &format!("task/{thread}/children"))?.unwrap_or_default();
    let is_borrower = |child: &Process| {
        children.split_whitespace().any(|pid| pid.parse() == Ok(child.pid))
            && sys::process::share_memory(process.pid, child.pid).unwrap_or(!child.has_execed)
    };
    Ok(tree.processes.iter().any(is_borrower))
}
