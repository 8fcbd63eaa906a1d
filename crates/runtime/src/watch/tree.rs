//! The processes of a run, found by descent from init, and the CPU time and page faults they have had.

use super::proc::{self, unless_gone};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{Stat, StatFlags};
use qharden_core::sys;
use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};

#[derive(Clone, Copy, Debug, Default)]
struct Counters {
    cpu_ns: u64,
    faults: u64,
}

impl std::ops::AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.cpu_ns += other.cpu_ns;
        self.faults += other.faults;
    }
}

pub(super) struct Process {
    pub(super) pid: i32,
    pub(super) parent: i32,
    /// /proc/PID, which keeps meaning this process when its number is reused.
    pub(super) folder: OwnedFd,
    pub(super) threads: u64,
    pub(super) thread_ids: Vec<i32>,
    pub(super) has_execed: bool,
    /// The folder of a live thread. The first thread's shows no memory or files once it has exited.
    pub(super) live_thread: Option<String>,
    own: Counters,
    reaped: Counters,
}

pub(super) struct Tree {
    pub(super) init: Process,
    /// Parents come before their children, so a child that is reaped mid-scan is not counted twice.
    pub(super) processes: Vec<Process>,
    /// The last sight of processes that have gone. A parent that ignores SIGCHLD keeps no record of them.
    departed: Counters,
    by_sight: Counters,
    by_kernel: Counters,
    /// Page faults so far. Each brings in at most one page of memory.
    pub(super) faults: u64,
    /// Whether a process came and went during the last scan, and so may have left a child unseen.
    pub(super) has_missed_one: bool,
}

impl Process {
    fn open(pid: i32) -> Result<Self> {
        proc::open_folder(AT_FDCWD, &format!("/proc/{pid}")).map(|folder| Self::new(pid, folder))
    }

    fn new(pid: i32, folder: OwnedFd) -> Self {
        let (own, reaped, thread_ids) = Default::default();
        Self {
            pid,
            parent: 0,
            folder,
            threads: 1,
            thread_ids,
            has_execed: false,
            live_thread: None,
            own,
            reaped,
        }
    }

    /// Returns the process's children, or `None` if it has gone.
    fn refresh(&mut self) -> Result<Option<Vec<i32>>> {
        // Read first: if the folder still answers afterwards, the number was not reused.
        let clock = clock_getcpuclockid(Pid::from_raw(self.pid)).and_then(|clock| clock.now());
        let Some(text) = proc::read(&self.folder, "stat")? else {
            return Ok(None);
        };
        let stat = Stat::from_read(text.as_bytes()).map_err(|_| Errno::EBADMSG)?;
        if stat.state == 'X' || stat.num_threads == 0 {
            return Ok(None);
        }
        let tick_ns = 1_000_000_000 / sys::ticks_per_second();
        let precise = clock.map(|time| std::time::Duration::from(time).as_nanos() as u64);
        self.own = Counters {
            cpu_ns: precise.unwrap_or((stat.utime + stat.stime) * tick_ns),
            faults: stat.minflt + stat.majflt,
        };
        self.reaped = Counters {
            cpu_ns: (stat.cutime + stat.cstime) as u64 * tick_ns,
            faults: stat.cminflt + stat.cmajflt,
        };
        (self.parent, self.threads) = (stat.ppid, stat.num_threads as u64);
        self.has_execed = stat.flags & StatFlags::PF_FORKNOEXEC.bits() == 0;

        let first = self.pid.to_string();
        let threads = if self.threads == 1 { vec![first.clone()] } else { proc::list(&self.folder, "task")? };
        self.live_thread = match stat.flags & StatFlags::PF_EXITING.bits() {
            0 => Some(".".to_owned()),
            _ => threads.iter().find(|thread| **thread != first).map(|thread| format!("task/{thread}")),
        };
        self.thread_ids = threads.iter().filter_map(|thread| thread.parse().ok()).collect();
        let mut children = Vec::new();
        for thread in threads {
            let list = proc::read(&self.folder, &format!("task/{thread}/children"))?.unwrap_or_default();
            children.extend(list.split_whitespace().filter_map(|pid| pid.parse::<i32>().ok()));
        }
        Ok(Some(children))
    }

    /// A file that describes the whole process; empty once it has exited.
    pub(super) fn read(&self, name: &str) -> Result<String> {
        let Some(thread) = &self.live_thread else {
            return Ok(String::new());
        };
        Ok(proc::read(&self.folder, &format!("{thread}/{name}"))?.unwrap_or_default())
    }
}

impl Tree {
    pub(super) fn new(init: i32, folder: &OwnedFd) -> Result<Self> {
        let (departed, by_sight, by_kernel) = Default::default();
        Ok(Self {
            init: Process::new(init, folder.try_clone().map_err(|_| Errno::EMFILE)?),
            processes: Vec::new(),
            departed,
            by_sight,
            by_kernel,
            faults: 0,
            has_missed_one: false,
        })
    }

    /// Another view of the same run, which has seen nothing yet.
    pub(super) fn afresh(&self) -> Result<Self> {
        Self::new(self.init.pid, &self.init.folder)
    }

    pub(super) fn scan(&mut self) -> Result<()> {
        let mut found = self.init.refresh()?.unwrap_or_default();
        let mut alive = HashSet::from([self.init.pid]);
        for mut process in std::mem::take(&mut self.processes) {
            match process.refresh()? {
                Some(children) => {
                    found.extend(children);
                    alive.insert(process.pid);
                    self.processes.push(process);
                }
                None => self.departed += process.own,
            }
        }
        self.has_missed_one = false;
        while let Some(pid) = found.pop() {
            if !alive.contains(&pid)
                && let Some(mut process) = unless_gone(Process::open(pid))?
                && let Some(children) = process.refresh()?
                // Otherwise the number has passed to a stranger since it was listed.
                && alive.contains(&process.parent)
            {
                found.extend(children);
                alive.insert(pid);
                self.processes.push(process);
            }
            self.has_missed_one |= !alive.contains(&pid);
        }
        self.add_up();
        Ok(())
    }

    /// Two lower bounds: one misses processes that came and went between scans, the other those
    /// that nobody waited for.
    fn add_up(&mut self) {
        let (mut by_sight, mut by_kernel) = (self.departed, self.init.reaped);
        for process in &self.processes {
            by_sight += process.own;
            by_kernel += process.own;
            by_kernel += process.reaped;
        }
        let seen = by_sight.faults.saturating_sub(self.by_sight.faults);
        self.faults += seen.max(by_kernel.faults.saturating_sub(self.by_kernel.faults));
        (self.by_sight, self.by_kernel) = (by_sight, by_kernel);
    }

    /// `earlier_ns` is what init had reaped before this step.
    pub(super) fn cpu_ns(&self, earlier_ns: u64) -> u64 {
        self.by_sight.cpu_ns.max(self.by_kernel.cpu_ns.saturating_sub(earlier_ns))
    }

    /// Processes that have exited and are not yet waited for count, as they do for the kernel.
    pub(super) fn tasks(&self) -> u64 {
        self.processes.iter().map(|process| process.threads).sum()
    }

    pub(super) fn signal(&self, signal: i32) {
        for process in &self.processes {
            let _ = sys::process::signal(process.folder.as_fd(), signal);
        }
    }
}
