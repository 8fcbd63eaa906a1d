//! Creates the init of each sandbox, as a fork of a small process with one thread.
//!
//! A fork of the owner would take longer the more memory the owner has, and would hold all its secrets.

use crate::channel::Channel;
use crate::helper::Helper;
use crate::init;
use crate::protocol::{During, Event, Failure, Stage};
use crate::spec::Namespaces;
use crate::sys::process::{self, Child};
use crate::sys::{self, fd};
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sched::CloneFlags;
use nix::sys::signal::Signal;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

crate::helper!(SPAWNER, c"sandbox-spawner", serve);

/// A spawner process, which is started when it is first needed, and again if it dies.
#[derive(Debug, Default)]
pub struct Spawner {
    /// Whether the owner is small enough to fork inits itself, for as long as it has one thread and no spawner process.
    is_owner_small: bool,
    current: Mutex<Option<Arc<Running>>>,
}

#[derive(Debug)]
pub(crate) struct Running {
    pub(crate) helper: Helper,
    owner: u32,
}

impl Drop for Running {
    /// It reaps the inits that are still ending, and then exits.
    fn drop(&mut self) {
        if self.owner == std::process::id() {
            self.helper.channel.hang_up();
            self.helper.process.await_end();
        }
    }
}

impl Spawner {
    pub fn for_small_owner() -> Self {
        Self { is_owner_small: true, ..Self::default() }
    }

    /// Starts the process now, so that it has the user, limits and namespaces that the caller has now.
    pub fn started() -> nix::Result<Self> {
        let spawner = Self::default();
        spawner.running().map(|_| spawner)
    }

    fn running(&self) -> nix::Result<Arc<Running>> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        // The channel shows a death before the process is gone.
        if let Some(running) =
            current.as_ref().filter(|running| !fd::is_readable(running.helper.channel.as_fd()))
        {
            return Ok(Arc::clone(running));
        }
        let running = Running { helper: SPAWNER.start(&[])?, owner: std::process::id() };
        Ok(Arc::clone(current.insert(running.into())))
    }

    /// `attached` is as for [`create`]. Returns the process that is to be init's parent, unless that is this one.
    pub(crate) fn ask(
        &self,
        namespaces: &Namespaces,
        attached: &[BorrowedFd],
    ) -> nix::Result<Option<Arc<Running>>> {
        if self.is_owner_small && process::has_one_thread() {
            // SAFETY: there is no other thread.
            unsafe { create(namespaces, attached, true) };
            return Ok(None);
        }
        let running = self.running()?;
        running.helper.channel.send(namespaces, attached).map(|()| Some(running))
    }
}

fn serve(channel: Channel, owner: OwnedFd) -> i32 {
    // An inherited SIG_IGN for SIGCHLD would lose the inits' use of resources.
    sys::signals::reset_actions();
    let (Ok(ended), Ok(())) =
        (sys::signals::descriptor_for(&Signal::SIGCHLD.into()), nix::unistd::chdir("/"))
    else {
        return 1;
    };
    loop {
        match fd::await_readable([owner.as_fd(), channel.as_fd(), ended.as_fd()], None) {
            Ok([false, true, _]) => match channel.receive() {
                Ok((namespaces, attached)) => {
                    // SAFETY: a helper starts no thread unless its main function does.
                    unsafe { create(&namespaces, &Vec::from_iter(attached.iter().map(AsFd::as_fd)), false) }
                }
                Err(_) => break,
            },
            Ok([false, false, _]) => drop(sys::signals::take(&ended)),
            _ => break,
        }
        while let Ok(Some(_)) = process::wait(libc::P_ALL, 0, libc::WEXITED | libc::WNOHANG) {}
    }
    channel.hang_up();
    while process::wait(libc::P_ALL, 0, libc::WEXITED).is_ok() {}
    0
}

/// `attached` holds init's end of the session's channel, on which the result is told, and a pidfd of the owner. If a user
/// namespace and a PID namespace follow, init starts inside the first and below the second.
///
/// # Safety
/// The process must have no other thread, since init goes on to allocate.
unsafe fn create(namespaces: &Namespaces, attached: &[BorrowedFd], needs_this_core: bool) {
    let [channel, owner, within @ ..] = attached else { return };
    let start = || -> Result<(Child, OwnedFd), Failure> {
        let (gate, opener) = nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC).during(Stage::Init)?;
        let main = || init::main(namespaces, [*channel, *owner, gate.as_fd()]);
        // Init makes the other namespaces itself, since that is slow and nobody need wait for it.
        let flags =
            CloneFlags::from_bits_retain(namespaces.flags & (libc::CLONE_NEWUSER | libc::CLONE_NEWPID));
        // SAFETY: the caller's promise.
        let init = unsafe { process::spawn(within, flags, main) }.during(Stage::Clone)?;
        if needs_this_core {
            let _ = process::move_to_another_core(init.pid);
        }
        if flags.contains(CloneFlags::CLONE_NEWUSER) {
            map_ids(init.pid, namespaces).during(Stage::IdMaps)?;
        }
        // Should the host run out of memory, the sandbox goes first. Where this is refused, an outer sandbox has done it.
        match fd::write_file(AT_FDCWD, &*format!("/proc/{}/oom_score_adj", init.pid), b"1000") {
            Ok(()) | Err(Errno::EROFS | Errno::EACCES | Errno::EPERM) => Ok((init, opener)),
            Err(errno) => Err(errno).during(Stage::Init),
        }
    };
    let started = start();
    let Ok(channel) = nix::unistd::dup(channel).map(Channel::from) else { return };
    match started {
        Ok((init, opener)) => {
            if channel.send(&Event::Created(init.pid), &[init.as_fd()]).is_ok() {
                let _ = nix::unistd::write(opener, b".");
                init.disown();
            }
        }
        Err(failure) => drop(channel.send(&Event::Failed(failure), &[])),
    }
}

fn map_ids(pid: i32, Namespaces { inside, outside, allows_setgroups, .. }: &Namespaces) -> nix::Result<()> {
    let write =
        |name: &str, text: &str| fd::write_file(AT_FDCWD, &*format!("/proc/{pid}/{name}"), text.as_bytes());
    if !allows_setgroups {
        write("setgroups", "deny")?;
    }
    write("uid_map", &format!("{} {} 1", inside.user, outside.user))?;
    write("gid_map", &format!("{} {} 1", inside.group, outside.group))
}
