//! Changes of mode, owner, times and length, which Landlock does not restrict.

use super::request::{Request, by_descriptor};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::sys::stat::{FchmodatFlags, FileStat, Mode, fchmodat};
use nix::unistd::{fchownat, truncate};
use qharden_core::sys;
use std::os::fd::{BorrowedFd, OwnedFd};

pub(super) enum Change {
    Mode(u32),
    Owner(u32, u32),
    /// Seconds and nanoseconds of the access and of the change. `None` is now.
    Times(Option<[[i64; 2]; 2]>),
    Length(i64),
}

/// The file that a call is about, and what it wants done.
pub(super) fn read(call: &Request) -> Result<(OwnedFd, Change)> {
    let [first, second, third, fourth, fifth, _] = call.args;
    let at = |from: u64, address: u64, flags: u64| {
        let (from, flags) = (from as i32, flags as i32);
        match call.text(address)? {
            _ if flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 => Err(Errno::EINVAL),
            path if path.is_empty() && flags & libc::AT_EMPTY_PATH != 0 => call.descriptor(from),
            path => call.resolve(from, &path, flags & libc::AT_SYMLINK_NOFOLLOW == 0),
        }
    };
    let (here, open) = (libc::AT_FDCWD as u64, || call.descriptor(first as i32));
    let at_or_open = |flags| if second == 0 { open() } else { at(first, second, flags) };
    let mode = |mode: u64| Change::Mode(u32::from(mode as u16));
    let owner = |user: u64, group: u64| Change::Owner(user as u32, group as u32);
    // `unit` is that of the second word of each time, in nanoseconds; 0 if there is none.
    let times = |address: u64, unit: i64| -> Result<Change> {
        let bytes =
            (address != 0).then(|| call.bytes(address, if unit == 0 { 16 } else { 32 })).transpose()?;
        Ok(Change::Times(bytes.map(|bytes| {
            let word = |index: usize| i64::from_ne_bytes(bytes.as_chunks().0[index]);
            [0, 1].map(|which| {
                if unit == 0 {
                    [word(which), 0]
                } else {
                    [word(2 * which), word(2 * which + 1).saturating_mul(unit)]
                }
            })
        })))
    };
    Ok(match call.syscall {
        "chmod" => (at(here, first, 0)?, mode(second)),
        "fchmod" => (open()?, mode(second)),
        "fchmodat" => (at(first, second, 0)?, mode(third)),
        "fchmodat2" => (at(first, second, fourth)?, mode(third)),
        "chown" => (at(here, first, 0)?, owner(second, third)),
        "lchown" => (at(here, first, libc::AT_SYMLINK_NOFOLLOW as u64)?, owner(second, third)),
        "fchown" => (open()?, owner(second, third)),
        "fchownat" => (at(first, second, fifth)?, owner(third, fourth)),
        "utime" => (at(here, first, 0)?, times(second, 0)?),
        "utimes" => (at(here, first, 0)?, times(second, 1000)?),
        "futimesat" => (at_or_open(0)?, times(third, 1000)?),
        "utimensat" => (at_or_open(fourth)?, times(third, 1)?),
        "truncate" => (at(here, first, 0)?, Change::Length(second as i64)),
        _ => return Err(Errno::ENOSYS),
    })
}

/// Whose files the program counts as the owner of, and which groups it is in.
pub(super) struct Standing {
    pub(super) users: [u32; 2],
    pub(super) groups: Vec<u32>,
}

impl Change {
    pub(super) fn check(&self, file: &FileStat, standing: &Standing) -> Result<()> {
        const UNCHANGED: u32 = u32::MAX;
        let is_owner = standing.users.contains(&file.st_uid);
        let is_allowed = match *self {
            Change::Mode(_) | Change::Times(Some(_)) => is_owner,
            Change::Owner(user, group) => {
                is_owner
                    && [UNCHANGED, file.st_uid].contains(&user)
                    && ([UNCHANGED, file.st_gid].contains(&group) || standing.groups.contains(&group))
            }
            Change::Times(None) | Change::Length(_) => {
                is_owner
                    || file.st_mode & 0o002 != 0
                    || (file.st_mode & 0o020 != 0 && standing.groups.contains(&file.st_gid))
            }
        };
        is_allowed.then_some(()).ok_or(Errno::EPERM)
    }

    pub(super) fn apply(&self, file: BorrowedFd) -> Result<()> {
        match *self {
            Change::Mode(mode) => fchmodat(
                AT_FDCWD,
                &by_descriptor(file),
                Mode::from_bits_truncate(mode),
                FchmodatFlags::FollowSymlink,
            ),
            Change::Owner(user, group) => {
                fchownat(file, "", Some(user.into()), Some(group.into()), AtFlags::AT_EMPTY_PATH)
            }
            Change::Times(times) => sys::fd::set_times(file, times.as_ref()),
            Change::Length(length) => truncate(&by_descriptor(file), length),
        }
    }
}
