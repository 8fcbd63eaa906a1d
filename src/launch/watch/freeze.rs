//! Holds a run's threads still with ptrace. Unlike SIGSTOP, that cannot be seen or undone from inside.

use super::proc;
use super::tree::{Process, Tree};
use crate::sys::{self, ptrace};
use nix::Result;
use nix::errno::Errno;
use std::collections::HashSet;
use std::time::Duration;

const PATIENCE_NS: u64 = 2_000_000_000;

/// Calls `wait` with the run frozen, or with the reason why it is not. If that returns false, the run is killed first.
pub(super) fn during(init: i32, wait: impl FnOnce(Result<()>) -> bool + Send) -> Result<()> {
    let mut tree = Tree::new(init)?;
    // When a tracer exits, the kernel lets go of every thread, in whatever state.
    let tracer = move || {
        if !wait(freeze(&mut tree)) {
            tree.signal(libc::SIGKILL);
        }
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, tracer).map(drop).map_err(|_| Errno::EAGAIN)
    })
}

/// A thread can be in the middle of starting another, so only a scan after all have come to rest is complete.
fn freeze(tree: &mut Tree) -> Result<()> {
    let (began, mut held, mut were_at_rest) = (sys::now(), HashSet::new(), false);
    loop {
        tree.scan()?;
        let (before, mut trouble) = (held.len(), None);
        for process in &tree.processes {
            for thread in &process.thread_ids {
                let is_held = held.contains(thread) || ptrace::hold(*thread).is_ok();
                held.extend(is_held.then_some(*thread));
                match state(process, *thread)? {
                    None | Some('Z' | 'X') => {}
                    // The last pause's tracer may still be on its way out.
                    _ if !is_held => trouble = Some(Errno::EPERM),
                    Some('t') => {}
                    Some('D') if awaits_vfork(tree, process, *thread)? => {}
                    _ => trouble = trouble.or(Some(Errno::ETIMEDOUT)),
                }
            }
        }
        match trouble {
            None if were_at_rest && held.len() == before => return Ok(()),
            Some(errno) if sys::now() - began > PATIENCE_NS => return Err(errno),
            Some(_) => std::thread::sleep(Duration::from_micros(20)),
            None => {}
        }
        were_at_rest = trouble.is_none();
    }
}

fn state(process: &Process, thread: i32) -> Result<Option<char>> {
    let stat = proc::read(&process.folder, &format!("task/{thread}/stat"))?;
    Ok(stat.and_then(|stat| stat.rsplit_once(") ")?.1.chars().next()))
}

/// Such a thread cannot stop before its child has execed, and the child is held.
fn awaits_vfork(tree: &Tree, process: &Process, thread: i32) -> Result<bool> {
    let children = proc::read(&process.folder, &format!("task/{thread}/children"))?.unwrap_or_default();
    let is_borrower = |child: &Process| {
        children.split_whitespace().any(|pid| pid.parse() == Ok(child.pid))
            && sys::process::share_memory(process.pid, child.pid).unwrap_or(!child.has_execed)
    };
    Ok(tree.processes.iter().any(is_borrower))
}
