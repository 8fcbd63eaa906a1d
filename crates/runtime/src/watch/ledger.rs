//! The most that a run can have written to the host's filesystems, so that it is not charged for what others write there.

use super::proc::{self, unless_gone};
use super::tree::{Process, Tree};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use qharden_core::sys::{self, writes::Writes};
use qharden_policy::plan::Plan;
use qharden_policy::syscalls::{Call, Verdict};
use qharden_policy::tables::Arch;
use std::os::fd::AsFd;

#[derive(Default)]
pub(crate) struct Ledger {
    /// Whether every filesystem in reach counts the pages that are changed on it.
    pub(super) counts_dirtied: bool,
    /// Init's first and latest word on the processes that it has reaped.
    reaped: Option<[Writes; 2]>,
    counted: u64,
    /// What `fallocate` was asked for.
    allocated: u64,
    /// Set once the program has a way to write that no counter would show.
    is_distrusted: bool,
    cpu_ns: u64,
    /// How many looks have found that the run may have written uncounted since the look before.
    pub(super) blind_looks: u64,
}

impl Ledger {
    pub(super) fn new(plan: &Plan) -> Self {
        let may_clone = |request: u64| {
            Call::native("ioctl", [3, request, 0, 0, 0, 0])
                .is_some_and(|call| plan.policy.syscalls.decide(Arch::NATIVE, &call) == Verdict::Allow)
        };
        let is_distrusted = !plan.has_listener
            || ["splice", "io_uring_setup", "io_submit"].iter().any(|call| plan.may_call(call))
            || [libc::FICLONE as _, libc::FICLONERANGE as _].into_iter().any(may_clone);
        Self { counts_dirtied: true, is_distrusted, ..Self::default() }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.counted.saturating_add(self.allocated)
    }

    pub(crate) fn hear_init(&mut self, writes: Writes) {
        self.reaped = Some([self.reaped.map_or(writes, |[first, _]| first), writes]);
    }

    pub(super) fn allocate(&mut self, length: u64) {
        self.allocated = self.allocated.saturating_add(length).saturating_add(2 * sys::page_size());
    }

    pub(crate) fn is_trusted(&self) -> bool {
        !self.is_distrusted
    }

    pub(crate) fn distrust(&mut self) {
        self.is_distrusted = true;
    }

    /// `processes` is empty in the last look. `cpu_ns` and `faults` are the step's so far.
    pub(super) fn look(
        &mut self,
        tree: &Tree,
        processes: &[Process],
        cpu_ns: u64,
        faults: u64,
    ) -> Result<()> {
        let mut is_blind = self.is_distrusted || self.reaped.is_none();
        let [first, latest] = self.reaped.unwrap_or_default();
        let mut total = self.weigh(latest).saturating_sub(self.weigh(first));
        for process in processes {
            match writes_of(process) {
                Ok(writes) => total += writes.map_or(0, |writes| self.weigh(writes)),
                // The kernel closes the count of a process that has exited. Init tells of its own children.
                Err(Errno::EACCES) => is_blind |= process.parent != tree.init.pid || has_memory(process)?,
                Err(errno) => return Err(errno),
            }
        }
        // Elsewhere, as on a tmpfs, each page fault can fill a hole in a mapped file.
        total += if self.counts_dirtied { 0 } else { faults * sys::page_size() };
        self.counted = self.counted.max(total);
        let has_run = std::mem::replace(&mut self.cpu_ns, cpu_ns) != cpu_ns || tree.has_missed_one;
        self.blind_looks += u64::from(is_blind && has_run);
        Ok(())
    }

    fn weigh(&self, Writes { calls, passed, dirtied }: Writes) -> u64 {
        // A write can begin and end in the middle of a new page.
        if self.counts_dirtied { dirtied } else { dirtied + passed + calls * 2 * sys::page_size() }
    }
}

fn writes_of(process: &Process) -> Result<Option<Writes>> {
    let file = openat(&process.folder, "io", OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty());
    unless_gone(file.and_then(|file| Writes::read(file.as_fd())))
}

fn has_memory(process: &Process) -> Result<bool> {
    Ok(proc::number(&process.read("status")?, "VmRSS:").is_some())
}

/// The run's share of a growth that is measured again and again, and that others may add to.
#[derive(Default)]
pub(super) struct Share {
    growth: u64,
    /// [`Ledger::blind_looks`] at the last two measurements. A slow one can be that late in showing a write.
    blind_looks: [u64; 2],
    /// What appeared while the ledger was blind.
    uncounted: u64,
}

impl Share {
    /// The most of `growth` that can be the run's data.
    pub(super) fn at_most(&mut self, growth: u64, ledger: &Ledger) -> u64 {
        if ledger.blind_looks > self.blind_looks[0] {
            self.uncounted += growth.saturating_sub(self.growth);
        }
        (self.growth, self.blind_looks) = (growth, [self.blind_looks[1], ledger.blind_looks]);
        ledger.bytes().saturating_add(self.uncounted)
    }
}
