//! Keeps one core free for the supervisor while a run races towards its memory ceiling.
//!
//! With every core busy, the supervisor waits whole scheduler ticks for its turn, and in one tick
//! a program can take tens of megabytes.

use super::tree::Tree;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use std::sync::LazyLock;

/// The cores that qharden may use, and so the program too.
static ALLOWED: LazyLock<Option<CpuSet>> = LazyLock::new(|| sched_getaffinity(Pid::from_raw(0)).ok());

pub(super) static CORES: LazyLock<u64> = LazyLock::new(|| {
    let count = |set: CpuSet| (0..CpuSet::count()).filter(|core| set.is_set(*core) == Ok(true)).count();
    ALLOWED.map_or(CpuSet::count(), count) as u64
});

/// How long the core stays reserved after the last sign of a race.
const LINGER_NS: u64 = 20_000_000;

#[derive(Default)]
pub(super) struct ElbowRoom {
    /// The cores left to the program, and until when.
    reserved: Option<(CpuSet, u64)>,
}

impl ElbowRoom {
    pub(super) fn update(&mut self, tree: &Tree, is_racing: bool, now: u64) {
        let Some(all) = *ALLOWED else { return };
        if is_racing && *CORES > 1 && tree.tasks() >= *CORES {
            let mut others = all;
            let _ = sched_getcpu().and_then(|core| others.unset(core));
            let others = self.reserved.map_or(others, |(chosen, _)| chosen);
            self.reserved = Some((others, now + LINGER_NS));
            confine(tree, &others);
        } else if self.reserved.take_if(|(_, until)| now > *until).is_some() {
            confine(tree, &all);
        }
    }
}

/// A thread that has just exited, or cannot be moved, only makes the watch a little less prompt.
fn confine(tree: &Tree, cores: &CpuSet) {
    for thread in tree.processes.iter().flat_map(|process| &process.thread_ids) {
        let _ = sched_setaffinity(Pid::from_raw(*thread), cores);
    }
}
