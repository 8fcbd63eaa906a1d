//! One step's cgroup: exact counts, limits that do not wait for a sample, and a kill that misses nobody.
//!
//! The kernel charges the scratch folder's pages to it, which are `disk` and not `memory`. So `memory.high`, which
//! holds a run back, follows the ceiling plus what the folder holds, and `memory.max` leaves the folder all its room.

pub mod parent;

use nix::fcntl::Flock;
use parent::RUN_PREFIX;
use qharden_core::sys;
use qharden_policy::error::{Context, Result};
use qharden_policy::limits::Limit;
use qharden_policy::plan::invocation::Invocation;
use qharden_policy::plan::{Plan, Step};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const PERIOD_US: u64 = 100_000;

pub(super) struct Cgroup {
    path: PathBuf,
    _lock: Flock<File>,
    members: OwnedFd,
    ceiling: u64,
    /// What `memory.high` allows on top of the ceiling.
    allowance: AtomicU64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Counts {
    pub(super) memory: u64,
    pub(super) was_out_of_memory: bool,
    pub(super) was_refused_a_task: bool,
    pub(super) cpu_ns: u64,
}

impl Cgroup {
    /// The program's, and the compiler's.
    pub(super) fn for_steps(plan: &Plan, invocation: &Invocation) -> Result<[Option<Arc<Self>>; 2]> {
        let mut cgroups = [None, None];
        for (parent, command) in plan
            .cgroup
            .iter()
            .flat_map(|parent| invocation.commands.iter().map(move |command| (parent, command)))
        {
            let created =
                Self::create(&parent.path, command.step, plan.policy.milli_cpus.filter(|_| parent.has_cpu));
            cgroups[usize::from(command.step.is_compile)] =
                Some(Arc::new(created.cannot(&format!("create a cgroup in {}", parent.path.display()))?));
        }
        Ok(cgroups)
    }

    fn create(parent: &Path, step: &Step, milli_cpus: Option<u32>) -> io::Result<Self> {
        let ceiling = step.limits[Limit::Memory];
        let attempt = || -> io::Result<Self> {
            let path = parent.join(format!("{RUN_PREFIX}{:016x}", sys::random()?));
            fs::create_dir(&path)?;
            let (lock, members) =
                (parent::lock(&path)?, File::options().write(true).open(path.join("cgroup.procs"))?);
            Ok(Self { path, _lock: lock, members: members.into(), ceiling, allowance: AtomicU64::new(0) })
        };
        // Until it is locked, another qharden can take it for a stale one.
        let cgroup = attempt().or_else(|_| attempt()).or_else(|_| attempt())?;
        cgroup.set("memory.high", Self::brake(ceiling))?;
        cgroup.set("memory.max", Self::brake(ceiling) + step.backstops.scratch_bytes)?;
        cgroup.set("memory.oom.group", 1)?;
        cgroup.set("pids.max", step.limits[Limit::Processes])?;
        if cgroup.path.join("memory.swap.max").exists() {
            cgroup.set("memory.swap.max", 0)?;
        }
        if let Some(share) = milli_cpus {
            cgroup.set("cpu.max", format!("{} {PERIOD_US}", u64::from(share) * PERIOD_US / 1000))?;
        }
        Ok(cgroup)
    }

    /// Just above the ceiling, so that a run is held back only once it is over, and its code stays cached.
    fn brake(ceiling: u64) -> u64 {
        ceiling + ceiling / 64
    }

    fn set(&self, file: &str, value: impl ToString) -> io::Result<()> {
        fs::write(self.path.join(file), value.to_string())
    }

    pub(super) fn members(&self) -> BorrowedFd<'_> {
        self.members.as_fd()
    }

    /// `in_scratch` is what this step has added to a scratch folder that lies in memory.
    pub(super) fn count(&self, in_scratch: u64) -> io::Result<Counts> {
        if self.allowance.swap(in_scratch, Relaxed) != in_scratch {
            self.set("memory.high", Self::brake(self.ceiling) + in_scratch)?;
        }
        let read = |file: &str| fs::read_to_string(self.path.join(file));
        let field = |text: &str, name: &str| {
            text.lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
                .unwrap_or(0u64)
        };
        let stat = read("memory.stat")?;
        // Cached files and names are left out: the kernel can drop them.
        let kernel = field(&stat, "kernel").saturating_sub(field(&stat, "slab_reclaimable"));
        let kernel = kernel.max(
            ["kernel_stack", "pagetables", "slab_unreclaimable"].iter().map(|name| field(&stat, name)).sum(),
        );
        Ok(Counts {
            memory: field(&stat, "anon")
                + field(&stat, "shmem").saturating_sub(in_scratch)
                + field(&stat, "sock")
                + kernel,
            was_out_of_memory: field(&read("memory.events")?, "oom") > 0,
            was_refused_a_task: field(&read("pids.events")?, "max") > 0,
            cpu_ns: field(&read("cpu.stat")?, "usage_usec") * 1000,
        })
    }

    /// From Linux 5.14. Before, init's sweep does it all.
    pub(super) fn kill(&self) {
        let _ = self.set("cgroup.kill", 1);
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        const MOST_TRIES: usize = 200;
        for _ in 0..MOST_TRIES {
            match fs::remove_dir(&self.path) {
                Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy => self.kill(),
                _ => return,
            }
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }
}
