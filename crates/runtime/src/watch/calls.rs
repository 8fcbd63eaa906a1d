//! What the watchdog measures while a guarded call waits, since the next sample could come too late.

use super::disk::Look;
use super::{Handles, Watch, descriptors, proc};
use crate::report::Breach;
use nix::Result;
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::FileStat;
use qharden_policy::limits::Limit;
use std::os::fd::OwnedFd;

impl Watch {
    /// Counts a thread that is about to start.
    pub(crate) fn new_thread(&mut self) -> Result<Option<Breach>> {
        // A sample can miss threads that were let through and have yet to start.
        const IN_FLIGHT: u64 = 4;
        if self.tasks + IN_FLIGHT >= self.limits[Limit::Processes] {
            self.tree.scan()?;
            self.tasks = self.tree.tasks();
        }
        self.tasks += 1;
        Ok(self.over(Limit::Processes, self.tasks))
    }

    /// Counts the processes before one of them is waited for. Until then, even one that has exited counts.
    pub(crate) fn before_reaping(&mut self) -> Result<Option<Breach>> {
        let load = proc::read(AT_FDCWD, "/proc/loadavg")?.unwrap_or_default();
        let last_pid = load.split_whitespace().last().and_then(|pid| pid.parse::<u64>().ok());
        let started_since = last_pid.zip(self.last_pid).and_then(|(now, before)| now.checked_sub(before));
        if started_since.is_some_and(|started| self.tasks + started <= self.limits[Limit::Processes]) {
            return Ok(None);
        }
        self.tree.scan()?;
        (self.tasks, self.last_pid) = (self.tree.tasks(), last_pid);
        self.peaks.raise(Limit::Processes, self.tasks);
        Ok(self.over(Limit::Processes, self.tasks))
    }

    /// Takes the evidence that a removal would destroy, unless that [calls for a hold](Watch::calls_for_hold).
    pub(crate) fn before_removal(&mut self, handles: &Handles) -> Result<Option<Breach>> {
        let breach = if self.disk.is_due() { self.measure(handles, Look::BeforeRemoval)? } else { None };
        if self.calls_for_hold() {
            self.next_sample = 0;
        }
        Ok(breach)
    }

    /// `file` is the program's to change, and about to be unlinked by `thread`.
    pub(crate) fn note_removal(
        &mut self,
        file: &OwnedFd,
        thread: i32,
        handles: &Handles,
    ) -> Result<Option<Breach>> {
        self.disk.note_removal(file, thread, handles)
    }

    pub(crate) fn before_allocation(
        &mut self,
        file: &FileStat,
        length: u64,
        handles: &Handles,
    ) -> Result<Option<Breach>> {
        self.disk.note_allocation(file, length, handles)
    }

    pub(crate) fn new_shared_mapping(&mut self, length: u64, handles: &Handles) -> Result<()> {
        self.memory.mappings.request(length, &self.tree, handles)
    }

    /// Counts the descriptors of a process that may be about to exit with them open.
    pub(crate) fn before_exit(&mut self, thread: i32) -> Result<Option<Breach>> {
        let count = descriptors::count_in(AT_FDCWD, &format!("/proc/{thread}/fd"))?;
        self.peaks.raise(Limit::OpenFiles, count);
        Ok(self.over(Limit::OpenFiles, count))
    }
}
