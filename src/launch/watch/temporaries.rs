//! Files that a program unlinks while it still writes to them, as temporary files are made.
//!
//! Such a file can be filled and closed between two samples. So the supervisor keeps it open until it has seen its last size.

use super::descriptors::id_of;
use super::objects::reopen;
use super::proc;
use super::walk::cost;
use crate::sys::fd::{has_writer, is_last_reference, is_readable};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use nix::sys::stat::{FileStat, fstat, stat};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// Each takes one of the supervisor's descriptors.
pub(crate) const MOST_KEPT: usize = 32;

#[derive(Default)]
pub(super) struct Temporaries {
    /// It queues each write and each close in the order in which they happened.
    log: Option<Inotify>,
    unread: Vec<InotifyEvent>,
    /// Each with the part of its cost that is not the program's doing.
    kept: BTreeMap<WatchDescriptor, (OwnedFd, u64)>,
}

/// What the files that have been closed since the last look came to.
#[derive(Default)]
pub(super) struct Closed {
    pub(super) lengths: Vec<u64>,
    /// The most that they, and those still open, cost at one time.
    pub(super) peak: u64,
}

impl Temporaries {
    pub(super) fn count(&self) -> usize {
        self.kept.len()
    }

    /// Whether one has been written to or closed since the last look.
    pub(super) fn have_news(&self) -> bool {
        !self.kept.is_empty()
            && (!self.unread.is_empty() || self.log.iter().any(|log| is_readable(log.as_fd())))
    }

    /// `file` is about to be unlinked by `thread`. One that cannot be kept is left to the samples.
    pub(super) fn keep_if_written(&mut self, file: &OwnedFd, thread: i32, given: u64) -> Result<bool> {
        let opened = reopen(file, OFlag::O_RDONLY | OFlag::O_NONBLOCK).ok();
        let Some(file) = opened.filter(|file| has_writer(file.as_fd())) else {
            return Ok(false);
        };
        // The writer may be a process of the host.
        let (id, table) = (id_of(&fstat(&file)?), format!("/proc/{thread}/fd"));
        let is_it =
            |number: &String| stat(format!("{table}/{number}").as_str()).is_ok_and(|open| id_of(&open) == id);
        if !proc::list(AT_FDCWD, &table).is_ok_and(|numbers| numbers.iter().any(is_it)) {
            return Ok(false);
        }
        if self.log.is_none() {
            self.log = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        }
        let (path, events) = (
            format!("/proc/self/fd/{}", file.as_raw_fd()),
            AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_CLOSE_WRITE,
        );
        let watch = self.log.as_ref().and_then(|log| log.add_watch(path.as_str(), events).ok());
        // A close that came before the watch would never be heard of.
        let watch = watch.filter(|_| has_writer(file.as_fd()));
        Ok(watch.map(|watch| self.kept.insert(watch, (file, given))).is_some())
    }

    /// What those cost that are still kept.
    pub(super) fn cost(&self) -> Result<u64> {
        self.kept.values().map(|(file, _)| fstat(file).map(|status| unnamed_cost(&status))).sum()
    }

    /// Lets go of the files that the program has closed.
    pub(super) fn release_closed(&mut self) -> Result<Closed> {
        let mut closed = Closed::default();
        if self.kept.is_empty() {
            return Ok(closed);
        }
        self.read_log()?;
        let settled = self.unread.len();
        let statuses = self.kept.iter().map(|(watch, (file, given))| Ok((*watch, (fstat(file)?, *given))));
        let mut statuses: BTreeMap<_, _> = statuses.collect::<Result<_>>()?;
        // A file had the size that was just read only from its last write on.
        self.read_log()?;
        let events = self.unread.iter().enumerate();
        let writes = events.clone().filter(|(_, event)| event.mask.contains(AddWatchFlags::IN_MODIFY));
        let last_writes: BTreeMap<_, _> = writes.map(|(index, event)| (event.wd, index)).collect();
        let is_end = |event: &InotifyEvent| event.mask.contains(AddWatchFlags::IN_CLOSE_WRITE);
        for (index, event) in events.take(settled).filter(|(_, event)| is_end(event)) {
            let is_complete =
                |watch: &WatchDescriptor| last_writes.get(watch).is_none_or(|last| *last < index);
            let complete = statuses.iter().filter(|(watch, _)| is_complete(watch));
            closed.peak = closed
                .peak
                .max(complete.map(|(_, (status, given))| unnamed_cost(status).saturating_sub(*given)).sum());
            if let Some(((status, _), (file, _))) =
                statuses.remove(&event.wd).zip(self.kept.remove(&event.wd))
            {
                closed.lengths.push(status.st_size as u64);
                empty_if_unused(&file, &status);
            }
        }
        if self.unread.iter().any(|event| event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW)) {
            self.kept.clear();
        }
        self.unread.drain(..settled);
        Ok(closed)
    }

    fn read_log(&mut self) -> Result<()> {
        /// The kernel's own queue is about this long. A program must not keep the supervisor reading.
        const MOST_EVENTS: usize = 1 << 15;
        let most = self.unread.len() + MOST_EVENTS;
        while let Some(log) = self.log.as_ref().filter(|_| self.unread.len() < most) {
            match log.read_events() {
                Err(Errno::EAGAIN) => break,
                events => self.unread.extend(events?),
            }
        }
        Ok(())
    }
}

/// A file whose unlink has failed is counted where its name is.
fn unnamed_cost(status: &FileStat) -> u64 {
    if status.st_nlink == 0 { cost(status) } else { 0 }
}

/// A sandbox that another thread has just forked holds a copy of the descriptor, and so would keep the space in use.
fn empty_if_unused(file: &OwnedFd, status: &FileStat) {
    if status.st_nlink == 0 && is_last_reference(file.as_fd()) {
        let _ = reopen(file, OFlag::O_WRONLY | OFlag::O_TRUNC);
    }
}
