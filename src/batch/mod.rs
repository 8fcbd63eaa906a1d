//! `batch`: a stream of tasks in, a fresh sandbox for each, and a stream of results out.

pub(crate) mod capacity;
mod csv_rows;
pub(crate) mod html;
pub(crate) mod intake;
pub(crate) mod profiles;
pub(crate) mod record;
pub(crate) mod results;
pub(crate) mod summary;

use crate::task::{self, Task, Whitespace};
use capacity::Throttle;
use intake::Entry;
use profiles::Profiles;
use qharden_policy::error::{Error, Result};
use qharden_policy::limits::Limit;
use qharden_runtime::Outcome;
use qharden_runtime::report::Status;
use qharden_runtime::workers;
use record::Record;
use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(crate) struct Batch<'a> {
    pub(crate) profiles: &'a Profiles,
    pub(crate) whitespace: Whitespace,
    pub(crate) throttle: &'a Throttle,
    pub(crate) interrupt: BorrowedFd<'a>,
    /// Is told of each shortage that has a task run again.
    pub(crate) on_shortage: &'a (dyn Fn(&Error) + Sync),
}

impl Batch<'_> {
    /// Gives each result to `keep` as it is ready. A task that is interrupted has none.
    pub(crate) fn run(
        &self,
        entries: impl Iterator<Item = Result<Entry>> + Send,
        keep: impl Fn(Record) -> Result<()> + Sync,
    ) -> Result<()> {
        workers::for_each(entries, self.throttle.jobs, |entry| {
            let record = self.record_of(entry?);
            match qharden_core::sys::fd::is_readable(self.interrupt) {
                true => Err(Error::host("interrupted")),
                false => keep(record),
            }
        })
    }

    pub(crate) fn record_of(&self, entry: Entry) -> Record {
        match entry {
            Entry::Task(task) => self.run_patiently(&task),
            Entry::Bad(record) => *record,
        }
    }

    /// A shortage of the host becomes a task's result only if it lasts while the task runs alone.
    fn run_patiently(&self, task: &Task) -> Record {
        const MOST_TRIES: usize = 32;
        let (throttle, is_hopeless) = (self.throttle, &self.throttle.is_hopeless);
        let record = Record::of_task(task, self.profiles.settings(task.language));
        let (mut pauses_ms, mut tries) = ([20, 100, 500, 2000].into_iter(), 1..);
        loop {
            let turn = throttle.take_turn();
            if qharden_core::sys::fd::is_readable(self.interrupt) {
                return record.failing(&Error::host("interrupted"));
            }
            let error = match self.run_task(task) {
                Ok((outcome, used)) => {
                    is_hopeless.store(false, Relaxed);
                    return Record { starved: self.was_starved(&outcome), used, ..record.with(outcome) };
                }
                Err(error) if error.is_passing && tries.next() < Some(MOST_TRIES) => error,
                Err(error) => return record.failing(&error),
            };
            (self.on_shortage)(&error);
            self.profiles.keep_none_ready();
            if !turn.back_off() {
                let Some(pause) = pauses_ms.next().filter(|_| !is_hopeless.load(Relaxed)) else {
                    is_hopeless.store(true, Relaxed);
                    return record.failing(&error);
                };
                std::thread::sleep(Duration::from_millis(pause));
            }
        }
    }

    fn run_task(&self, task: &Task) -> Result<(Outcome, BTreeMap<Limit, f64>)> {
        self.profiles.with_sandbox(task, |sandbox| {
            let token = task::new_token()?;
            let mut outcome = sandbox.run_until(&task.job(&token), Some(self.interrupt))?;
            task.oracle(&token).judge(&mut outcome, Some(self.whitespace));
            let used = shares(&outcome, &sandbox.plan().run.limits);
            Ok((outcome, used))
        })
    }

    fn was_starved(&self, outcome: &Outcome) -> bool {
        let (report, cores) = (&outcome.report, workers::cores());
        let usage = report.compile_usage.filter(|_| report.ended_in_compile).unwrap_or(report.usage);
        let is_busy = || {
            let load = <procfs::LoadAverage as procfs::Current>::current();
            self.throttle.busiest() > cores
                || load.is_ok_and(|load| load.one > cores as f32 || load.cur as usize > cores + 1)
        };
        report.status == Status::Limit
            && report.limit.as_ref().is_some_and(|breach| breach.name == Limit::WallTime)
            && usage.cpu_ms < usage.wall_ms / 2.0
            && is_busy()
    }
}

/// How much of each ceiling the program was seen to use, in thousandths rounded up.
fn shares(outcome: &Outcome, limits: &qharden_policy::limits::Limits) -> BTreeMap<Limit, f64> {
    let Some(step) = outcome.observed.iter().find(|step| !step.is_compile) else {
        return BTreeMap::new();
    };
    let stopped_at = |limit| {
        outcome
            .report
            .limit
            .as_ref()
            .filter(|breach| breach.name == limit)
            .map_or(0, |breach| breach.observed)
    };
    let share = |limit| {
        (step.peaks[limit].max(stopped_at(limit)) as f64 * 1000.0 / limits[limit].max(1) as f64).ceil()
            / 1000.0
    };
    record::MEASURED.into_iter().map(|limit| (limit, share(limit))).collect()
}
