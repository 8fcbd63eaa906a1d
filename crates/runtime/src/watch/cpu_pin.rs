//! Ties a run to the supervisor's core while it races towards its memory ceiling.
//!
//! On a busy host the supervisor waits whole scheduler ticks for its turn, and meanwhile a program
//! on other cores can take tens of megabytes. On one core, whatever delays the one delays the other.

use super::tree::Tree;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use std::sync::LazyLock;

/// How many cores qharden may use, and so the program too.
pub(super) static CORES: LazyLock<u64> = LazyLock::new(|| {
    let count = |set: CpuSet| (0..CpuSet::count()).filter(|core| set.is_set(*core) == Ok(true)).count();
    sched_getaffinity(THIS_THREAD).map_or(CpuSet::count(), count) as u64
});

/// How long the pin stays on after the last sign of a race.
const LINGER_NS: u64 = 20_000_000;
const THIS_THREAD: Pid = Pid::from_raw(0);

#[derive(Default)]
pub(super) struct CpuPin(Option<Tied>);

struct Tied {
    core: CpuSet,
    /// The supervising thread's own cores, which the program inherited.
    before: CpuSet,
    until: u64,
}

impl Tied {
    fn here() -> nix::Result<Self> {
        let (mut core, before) = (CpuSet::new(), sched_getaffinity(THIS_THREAD)?);
        core.set(sched_getcpu()?)?;
        sched_setaffinity(THIS_THREAD, &core).map(|()| Self { core, before, until: 0 })
    }
}

impl Drop for Tied {
    fn drop(&mut self) {
        let _ = sched_setaffinity(THIS_THREAD, &self.before);
    }
}

impl CpuPin {
    pub(super) fn update(&mut self, tree: &Tree, is_racing: bool, now: u64) {
        if is_racing && self.0.is_none() {
            self.0 = Tied::here().ok();
        }
        if let Some(tied) = self.0.as_mut().filter(|_| is_racing) {
            tied.until = now + LINGER_NS;
            confine(tree, &tied.core);
        } else if let Some(tied) = self.0.take_if(|tied| now > tied.until) {
            confine(tree, &tied.before);
        }
    }
}

/// A thread that has just exited, or cannot be moved, only makes the watch a little less prompt.
fn confine(tree: &Tree, cores: &CpuSet) {
    for thread in tree.processes.iter().flat_map(|process| &process.thread_ids) {
        let _ = sched_setaffinity(Pid::from_raw(*thread), cores);
    }
}
