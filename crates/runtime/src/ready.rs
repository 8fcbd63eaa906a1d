//! Sandboxes, and warm forks in them, that are built before they are asked for. Each is used once. While it waits, its
//! processes sleep in the kernel.

use crate::input::Stdin;
use crate::site::{Origin, Site};
use qharden_core::spawner::Spawner;
use qharden_policy::error::{Context, Result};
use qharden_policy::host::lacks::Lacks;
use qharden_policy::job::{Input, Job, Program};
use qharden_policy::plan::Plan;
use qharden_policy::plan::invocation::Invocation;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(crate) struct Reserve {
    most: usize,
    /// A caller that runs one job only should not pay for a second.
    has_been_asked: AtomicBool,
    /// The oldest first. A shortage that was met on the way is for the next taker, who can run fewer at once.
    waiting: Mutex<VecDeque<Result<Ready>>>,
}

struct Ready {
    site: Site,
    stdin: Stdin,
    lacks: Lacks,
    granted: Granted,
}

/// For each granted path, the device and the inode that it leads to.
type Granted = Vec<Option<(u64, u64)>>;

fn granted(plan: &Plan) -> Granted {
    let identify = |path| nix::sys::stat::stat(path).ok().map(|found| (found.st_dev, found.st_ino));
    plan.view.visible.keys().map(identify).collect()
}

impl Reserve {
    pub(crate) fn new(most: usize) -> Self {
        Self { most, has_been_asked: AtomicBool::new(false), waiting: Mutex::default() }
    }

    /// Whether the job's site would be the same as the next script's.
    pub(crate) fn serves(plan: &Plan, job: &Job, origin: Origin) -> bool {
        let is_plain = job.args.is_empty() && !job.streams_output && !job.is_disturbed;
        is_plain
            && matches!(job.program, Program::Script { .. })
            && plan.root.is_some()
            && !matches!(origin, Origin::Workspace(_))
    }

    fn waiting(&self) -> MutexGuard<'_, VecDeque<Result<Ready>>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One that is as a new one would be. A warm fork has its stdin already, which then takes the place of `stdin`.
    pub(crate) fn take(
        &self,
        plan: &Plan,
        job: &Job,
        origin: Origin,
        stdin: &mut Option<Stdin>,
    ) -> Result<Option<Site>> {
        let Some(mut ready) = self.waiting().pop_front().transpose()? else { return Ok(None) };
        let has_input = matches!(job.input, Input::Bytes(_));
        let has_same_origin = match (&ready.site.fork, origin) {
            (Some((_, its)), Origin::Warm(template)) => {
                Arc::ptr_eq(its, template) && ready.stdin.copy.is_some() == has_input
            }
            (fork, origin) => fork.is_none() && matches!(origin, Origin::Cold),
        };
        if !has_same_origin || ready.lacks != plan.host.lacks || ready.granted != granted(plan) {
            ready.site.session.abandon();
            return Ok(None);
        }
        if ready.site.fork.is_some() {
            if let Input::Bytes(bytes) = &job.input {
                ready.stdin.fill(bytes.as_slice()).cannot("prepare the program's stdin")?;
            }
            *stdin = Some(ready.stdin);
        }
        Ok(Some(ready.site))
    }

    /// Asks for one more, for a job like this one.
    pub(crate) fn refill(
        &self,
        spawner: &Spawner,
        plan: &Plan,
        invocation: &Invocation,
        job: &Job,
        origin: Origin,
    ) {
        if !self.has_been_asked.swap(true, Relaxed) || self.waiting().len() >= self.most {
            return;
        }
        let prepare = || {
            let stdin = if matches!(job.input, Input::Bytes(_)) {
                Stdin::blank()
            } else {
                Stdin::new(&Input::Nothing, false)
            };
            let (stdin, granted) = (stdin.cannot("prepare the program's stdin")?, granted(plan));
            let site = Site::new(spawner, plan, invocation, job, &stdin, origin)?;
            Ok(Ready { site, stdin, lacks: plan.host.lacks, granted })
        };
        let ready: Result<Ready> = prepare();
        if ready.as_ref().err().is_none_or(|error| error.is_passing) {
            self.waiting().push_back(ready);
        }
    }
}
