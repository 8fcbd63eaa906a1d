//! The `disk` and `file_size` ceilings.
//!
//! A private scratch folder is a filesystem, which counts itself. Folders of the host are walked,
//! and compared with how they were before the step.

use super::descriptors::Descriptors;
use super::walk::{self, Tally, Walk};
use super::{Given, Handles};
use crate::child::scratch;
use crate::plan::backstops::SMALLEST_FILE;
use crate::plan::{Plan, Step, c_string};
use crate::policy::limits::Limit;
use crate::report::Breach;
use crate::sys;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sys::resource::Resource;
use nix::sys::stat::fstat;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const ENTRIES_PER_SAMPLE: usize = 256;

pub(super) struct Disk {
    disk: u64,
    file_size: u64,
    /// No file that the program wrote can be longer than this.
    longest_possible: u64,
    /// What earlier commands of a workspace have used up.
    carried: u64,
    has_private_scratch: bool,
    grants: Vec<OwnedFd>,
    /// The bytes and files in a private scratch folder when the step began.
    pub(super) scratch_before: (u64, u64),
    pub(super) host_before: Tally,
    /// The bytes in use on each host filesystem when the step began.
    filesystems_before: BTreeMap<u64, u64>,
    host_growth: u64,
    is_partly_hidden: bool,
    host_walk: Paced,
    private_walk: Paced,
    last_total: u64,
    pub(super) peak: u64,
    pub(super) is_growing: bool,
}

/// A walk that is repeated, with rests in proportion to its cost.
#[derive(Default)]
struct Paced {
    walk: Option<Walk>,
    spent_ns: u64,
    resumes_at: u64,
}

impl Paced {
    fn step(&mut self, is_last: bool, start: impl FnOnce() -> Walk) -> Option<Tally> {
        const REST: u64 = 10;
        let began = sys::now();
        if is_last {
            return Some(start().finish());
        }
        if began < self.resumes_at {
            return None;
        }
        let is_complete = self.walk.get_or_insert_with(start).advance(ENTRIES_PER_SAMPLE);
        self.spent_ns += sys::now() - began;
        let tally = self.walk.take_if(|_| is_complete)?.tally;
        self.resumes_at = began + std::mem::take(&mut self.spent_ns) * REST;
        Some(tally)
    }
}

/// What all in a scratch folder costs against `disk`: without end, if a part cannot be seen.
pub(in crate::launch) fn held_by(folder: BorrowedFd, plan: &Plan) -> Result<u64> {
    match plan.root {
        Some(_) => {
            scratch::usage(folder).map(|(bytes, files)| bytes.max(files.saturating_sub(1) * SMALLEST_FILE))
        }
        None => Ok(match Walk::new([folder], u64::MAX).finish() {
            Tally { unseen: 0, bytes, .. } => bytes.saturating_sub(SMALLEST_FILE),
            _ => u64::MAX,
        }),
    }
}

impl Disk {
    pub(super) fn new(plan: &Plan, step: &Step, handles: &Handles, given: &Given) -> Result<Self> {
        let placed = &given.placed;
        let shared = handles.scratch.as_ref().filter(|_| given.shares_disk);
        let held = shared.map(|folder| held_by(folder.as_fd(), plan)).transpose()?;
        let pin = |path| sys::fd::pin(AT_FDCWD, &c_string(path).map_err(|_| Errno::EINVAL)?);
        let backstop = step.backstops.rlimits.iter().find(|limit| limit.resource == Resource::RLIMIT_FSIZE);
        let mut disk = Self {
            disk: step.limits[Limit::Disk],
            file_size: step.limits[Limit::FileSize],
            longest_possible: backstop.map_or(u64::MAX, |limit| limit.hard),
            // Past the ceiling already, a command can still make room.
            carried: held.unwrap_or(0).min(step.limits[Limit::Disk]),
            has_private_scratch: plan.root.is_some(),
            grants: plan.view.writable().map(pin).collect::<Result<_>>()?,
            scratch_before: (0, 0),
            host_before: Tally::default(),
            filesystems_before: BTreeMap::new(),
            host_growth: 0,
            is_partly_hidden: false,
            host_walk: Paced::default(),
            private_walk: Paced::default(),
            last_total: 0,
            peak: 0,
            is_growing: false,
        };
        disk.filesystems_before = disk.filesystems(handles)?;
        disk.host_before = Walk::new(disk.host_roots(handles), disk.file_size).finish();
        let private = Walk::new(disk.private_roots(handles), disk.file_size).finish();
        disk.host_before.oversize.extend(private.oversize.into_iter().chain(placed.iter().copied()));
        if !disk.has_private_scratch && handles.scratch.is_none() {
            disk.host_before.bytes += SMALLEST_FILE
                + placed.iter().map(|length| length.max(&1).next_multiple_of(SMALLEST_FILE)).sum::<u64>();
        }
        Ok(disk)
    }

    fn host_roots<'a>(&'a self, handles: &'a Handles) -> Vec<BorrowedFd<'a>> {
        let scratch = handles.scratch.iter().filter(|_| !self.has_private_scratch);
        self.grants.iter().chain(scratch).map(AsFd::as_fd).collect()
    }

    fn private_roots<'a>(&self, handles: &'a Handles) -> Vec<BorrowedFd<'a>> {
        let both = handles.scratch.iter().chain(&handles.shared_memory);
        both.filter(|_| self.has_private_scratch).map(AsFd::as_fd).collect()
    }

    fn filesystems(&self, handles: &Handles) -> Result<BTreeMap<u64, u64>> {
        let used = |root| Ok((fstat(root)?.st_dev, scratch::usage(root)?.0));
        self.host_roots(handles).into_iter().map(used).collect()
    }

    /// What the step has added to its scratch folder and grants, as far as they lie in memory.
    pub(super) fn in_memory(&mut self, handles: &Handles) -> Result<u64> {
        let private =
            self.private_roots(handles).first().map(|scratch| scratch::usage(*scratch)).transpose()?;
        let is_tmpfs =
            |root: &BorrowedFd| fstatfs(root).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC);
        let on_host = match self.host_roots(handles).iter().any(is_tmpfs) {
            true => self.filesystems(handles).map(|now| self.filesystem_growth(&now))?.min(self.disk),
            false => 0,
        };
        Ok(private.map_or(0, |(bytes, _)| bytes.saturating_sub(self.scratch_before.0)) + on_host)
    }

    /// How much more can be written before the backstop refuses it.
    pub(super) fn room(&self) -> u64 {
        (self.disk + self.disk / 4).saturating_sub(self.last_total)
    }

    pub(super) fn is_walking(&self) -> bool {
        self.host_walk.walk.is_some()
    }

    /// `descriptors` is absent in the last sample, when no process is left.
    pub(super) fn sample(
        &mut self,
        handles: &Handles,
        descriptors: Option<&mut Descriptors>,
    ) -> Result<Option<Breach>> {
        let is_last = descriptors.is_none();
        let mut oversize = BTreeSet::new();
        let (private, may_be_oversize) = self.private_growth(handles)?;
        let has_files = |root: &BorrowedFd| !scratch::usage(*root).is_ok_and(|(_, files)| files <= 1);
        if may_be_oversize || (is_last && self.private_roots(handles).iter().any(has_files)) {
            let (roots, file_size) = (self.private_roots(handles), self.file_size);
            let tally = self.private_walk.step(is_last, || Walk::new(roots, file_size));
            oversize.extend(tally.into_iter().flat_map(|tally| tally.oversize));
        }
        let has_host_roots = !self.host_roots(handles).is_empty();
        if has_host_roots {
            oversize.extend(self.walk_host(handles, is_last)?);
        }
        let on_host = self.filesystems(handles)?;
        let (mut unnamed, mut is_partly_hidden) = (0, self.is_partly_hidden);
        if let Some(descriptors) = descriptors.filter(|_| may_be_oversize || has_host_roots) {
            for status in descriptors.inspect()?.unnamed_files() {
                oversize.extend(Some(status.st_size as u64).filter(|length| *length > self.file_size));
                unnamed += if on_host.contains_key(&status.st_dev) { walk::cost(status) } else { 0 };
            }
            if self.carried + private + self.filesystem_growth(&on_host) > self.disk {
                is_partly_hidden |= descriptors.hide_files_on(|device| on_host.contains_key(&device))?;
            }
        }
        let unseen = if is_partly_hidden { self.filesystem_growth(&on_host) } else { 0 };

        let total = self.carried + private + unseen.max(self.host_growth + unnamed);
        self.peak = self.peak.max(total);
        self.is_growing = total > std::mem::replace(&mut self.last_total, total);
        let is_new =
            |length: &u64| *length <= self.longest_possible && !self.host_before.oversize.contains(length);
        Ok(match oversize.into_iter().rev().find(is_new) {
            Some(observed) => {
                Some(Breach { name: Limit::FileSize, ceiling: self.file_size, observed, certain: true })
            }
            None if total > self.disk => {
                // Others can write to a granted folder too.
                let certain = (self.grants.is_empty() && !is_partly_hidden)
                    || self.carried + private + unnamed > self.disk;
                Some(Breach { name: Limit::Disk, ceiling: self.disk, observed: total, certain })
            }
            None => None,
        })
    }

    /// What a private scratch folder has grown by, and whether it or /dev/shm could hold too long a file.
    fn private_growth(&self, handles: &Handles) -> Result<(u64, bool)> {
        let [scratch, shared_memory] = self.private_roots(handles)[..] else {
            return Ok((0, false));
        };
        let ((bytes, files), (bytes_before, files_before)) = (scratch::usage(scratch)?, self.scratch_before);
        let growth =
            bytes.saturating_sub(bytes_before).max(files.saturating_sub(files_before) * SMALLEST_FILE);
        Ok((growth, bytes.max(scratch::usage(shared_memory)?.0) > self.file_size))
    }

    /// Updates `host_growth` whenever a walk completes, and returns the oversize lengths it met.
    fn walk_host(&mut self, handles: &Handles, is_last: bool) -> Result<BTreeSet<u64>> {
        let mut paced = std::mem::take(&mut self.host_walk);
        let tally = paced.step(is_last, || Walk::new(self.host_roots(handles), self.file_size));
        self.host_walk = paced;
        let Some(tally) = tally else {
            return Ok(BTreeSet::new());
        };
        self.host_growth = tally.bytes.saturating_sub(self.host_before.bytes);
        self.is_partly_hidden = tally.unseen > 0;
        Ok(tally.oversize)
    }

    /// The growth of the whole filesystems, which stands in for whatever the program hides from a walk.
    fn filesystem_growth(&mut self, now: &BTreeMap<u64, u64>) -> u64 {
        let growth = |(device, used): (&u64, &u64)| {
            used.saturating_sub(*self.filesystems_before.entry(*device).or_insert(*used))
        };
        now.iter().map(growth).sum()
    }
}
