//! Ends every process that the program started.

use crate::plan::Plan;
use crate::sys::process::wait;
use nix::fcntl::{OFlag, open};
use nix::sched::CloneFlags;
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, getpid};

/// Init reaps them itself: left to the kernel's teardown, their CPU time would be lost. Returns the most bytes that
/// one of them has had resident.
pub(super) fn end_all_processes(plan: &Plan) -> u64 {
    let mut largest_resident = 0;
    let owns_pid_namespace = plan.has(CloneFlags::CLONE_NEWPID) && getpid().as_raw() == 1;
    loop {
        if owns_pid_namespace {
            // Anywhere else, -1 would mean every process of the user.
            let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
        } else {
            kill_children();
        }
        let mut ended = wait(libc::P_ALL, 0, libc::WEXITED);
        if ended.is_err() {
            return largest_resident;
        }
        while let Ok(Some(child)) = ended {
            largest_resident = largest_resident.max(child.largest_resident);
            ended = wait(libc::P_ALL, 0, libc::WEXITED | libc::WNOHANG);
        }
    }
}

pub(super) fn is_only_child(payload: i32) -> bool {
    let mut has_others = false;
    each_child(|pid| has_others |= pid != payload).is_ok() && !has_others
}

/// Init is a subreaper, so each round hands it the next generation. An unreaped child keeps its
/// number, so no other process can be hit.
fn kill_children() {
    let _ = each_child(|pid| {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    });
}

pub(super) fn each_child(mut visit: impl FnMut(i32)) -> nix::Result<()> {
    let list = open(c"/proc/thread-self/children", OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?;
    let (mut buffer, mut pid) = ([0; 4096], 0i32);
    while let length @ 1.. = nix::unistd::read(&list, &mut buffer)? {
        for byte in buffer.iter().take(length) {
            if byte.is_ascii_digit() {
                pid = pid * 10 + i32::from(byte - b'0');
            } else if pid > 0 {
                visit(std::mem::take(&mut pid));
            }
        }
    }
    Ok(())
}
