//! Memory that belongs to no one process: /dev/shm, System V objects, sockets and shared mappings.

use super::tree::Tree;
use super::{Handles, proc};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use qharden_core::sys;
use qharden_core::sys::folder;
use qharden_policy::plan::backstops::SMALLEST_FILE;
use std::collections::{BTreeMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::LazyLock;

/// The kernel's bookkeeping for one System V object, message or semaphore.
const OBJECT_BYTES: u64 = 1024;
const ITEM_BYTES: u64 = 64;

pub(super) static SOCKET_CAPACITY: LazyLock<u64> = LazyLock::new(|| {
    let default =
        |name| std::fs::read_to_string(format!("/proc/sys/net/core/{name}")).ok()?.trim().parse().ok();
    ["wmem_default", "rmem_default"].into_iter().filter_map(default).fold(256 << 10, u64::max)
});

/// What the kernel counts exactly.
pub(super) fn counted(handles: &Handles) -> Result<u64> {
    let in_folder = handles.shared_memory.as_ref().map(|folder| folder::usage(folder.as_fd()));
    let (bytes, files) = in_folder.transpose()?.unwrap_or_default();
    Ok(bytes.max(files * SMALLEST_FILE)
        + handles.objects.borrow_mut().bytes()?
        + sum_table(&handles.sysv_memory, &[("rss", 1), ("swap", 1)])?
        + sum_table(&handles.sysv_queues, &[("cbytes", 1), ("qnum", ITEM_BYTES)])?
        + sum_table(&handles.sysv_semaphores, &[("nsems", ITEM_BYTES)])?)
}

fn sum_table(table: &Option<OwnedFd>, weights: &[(&str, u64)]) -> Result<u64> {
    let text = table.as_ref().map(proc::read_from_start).transpose()?.unwrap_or_default();
    let mut lines = text.lines();
    let weight =
        |column: &str| weights.iter().find(|(name, _)| *name == column).map_or(0, |(_, weight)| *weight);
    let columns: Vec<u64> = lines.next().unwrap_or("").split_whitespace().map(weight).collect();
    let row = |line: &str| {
        let cells = line.split_whitespace().map(|cell| cell.parse().unwrap_or(0));
        OBJECT_BYTES + cells.zip(&columns).map(|(cell, weight): (u64, _)| cell * weight).sum::<u64>()
    };
    Ok(lines.map(row).sum())
}

/// Every socket of the run's network namespace at the size that its buffer can reach. The count
/// includes those in a backlog or in flight, which no descriptor shows.
pub(super) fn socket_buffers(tree: &Tree) -> Result<u64> {
    match proc::number(&tree.init.read("net/sockstat")?, "sockets: used") {
        Some(count @ 1..) => Ok(count * *SOCKET_CAPACITY),
        _ => Ok(0),
    }
}

/// Shared anonymous mappings. Their pages stay allocated when no process has them resident, and
/// the kernel does not tell how many there are. Three things bound them: the sizes that were asked
/// for, the growth of all shared memory on the host, and the page faults that private memory does
/// not explain.
#[derive(Default)]
pub(super) struct Mappings {
    /// How often each size was asked for.
    requests: BTreeMap<u64, usize>,
    total: u64,
    /// The lowest [`unaccounted`] since the first request.
    low_water: Option<u64>,
    /// [`Mappings::unexplained`] at the first request.
    unexplained_before: i64,
    /// Each page takes a fault, but a child that nobody waits for takes its count with it.
    has_had_children: bool,
    pub(super) private: u64,
}

/// The host's shared memory, less what the run's own folders and objects explain.
fn unaccounted(handles: &Handles) -> Result<u64> {
    let all = proc::bytes(&proc::read(AT_FDCWD, "/proc/meminfo")?.ok_or(Errno::ENOENT)?, "Shmem:");
    let private = handles.scratch.as_ref().filter(|_| handles.shared_memory.is_some());
    let scratch = private.map(|folder| folder::usage(folder.as_fd())).transpose()?;
    Ok(all.saturating_sub(counted(handles)? + scratch.unwrap_or_default().0))
}

impl Mappings {
    /// The pages faulted in so far that private memory does not hold.
    fn unexplained(&self, tree: &Tree) -> i64 {
        (tree.faults * sys::page_size()) as i64 - self.private as i64
    }

    pub(super) fn request(&mut self, length: u64, tree: &Tree, handles: &Handles) -> Result<()> {
        const MOST_SIZES: usize = 1024;
        if self.low_water.is_none() {
            self.low_water = Some(unaccounted(handles)?);
            self.unexplained_before = self.unexplained(tree);
        }
        let length = length.min(1 << 48).next_multiple_of(sys::page_size());
        let length = if self.requests.len() < MOST_SIZES { length } else { length.next_power_of_two() };
        *self.requests.entry(length).or_default() += 1;
        self.total = self.total.saturating_add(length);
        Ok(())
    }

    /// A cheap upper bound.
    pub(super) fn at_most(&mut self, resident: u64, tree: &Tree, handles: &Handles) -> Result<u64> {
        let by_faults = (self.unexplained(tree) - self.unexplained_before).max(0) as u64;
        let Some(low_water) = &mut self.low_water else {
            return Ok(0);
        };
        let now = unaccounted(handles)?;
        *low_water = now.min(*low_water);
        self.has_had_children |= tree.processes.len() > 1;
        let touched = (now - *low_water).min(if self.has_had_children { u64::MAX } else { by_faults });
        Ok(self.total.min(resident.max(touched)))
    }

    /// The most that the mappings which still exist can hold.
    pub(super) fn capacity(&self, tree: &Tree) -> Result<u64> {
        let mut objects = HashSet::new();
        for process in &tree.processes {
            let maps = match process.read("maps") {
                Err(Errno::EACCES) => return Ok(self.total),
                maps => maps?,
            };
            let is_shared =
                |line: &&str| line.ends_with("/dev/zero (deleted)") || line.contains("[anon_shmem:");
            let inodes = maps.lines().filter(is_shared).filter_map(|line| line.split_whitespace().nth(4));
            objects.extend(inodes.map(str::to_owned));
        }
        let largest_first =
            self.requests.iter().rev().flat_map(|(size, count)| std::iter::repeat_n(*size, *count));
        Ok(largest_first.take(objects.len()).fold(0, u64::saturating_add))
    }
}
