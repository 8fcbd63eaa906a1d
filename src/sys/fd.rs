//! Descriptors, files and folders.

use super::{adopt, syscall};
use nix::Result;
use nix::fcntl::{FcntlArg, OFlag, OpenHow, ResolveFlag, fcntl, openat2};
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

/// Moves a descriptor off 0, 1 and 2, where it lands if the caller has closed its own.
pub(crate) fn above_stdio(descriptor: OwnedFd) -> Result<OwnedFd> {
    if descriptor.as_raw_fd() > 2 {
        return Ok(descriptor);
    }
    let moved = fcntl(&descriptor, FcntlArg::F_DUPFD_CLOEXEC(3))?;
    // SAFETY: a new descriptor.
    Ok(unsafe { adopt(moved.into()) })
}

/// A handle on `path` that fails if any part of it has become a symbolic link.
pub(crate) fn pin(from: impl AsFd, path: &CStr) -> Result<OwnedFd> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
    openat2(from, path, how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS))
}

pub(crate) fn write_all(file: impl AsFd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[nix::unistd::write(&file, bytes)?..];
    }
    Ok(())
}

/// How many bytes wait in a pipe.
pub(crate) fn unread_bytes(pipe: BorrowedFd) -> Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: FIONREAD writes one int.
    unsafe { syscall!(SYS_ioctl, pipe.as_raw_fd(), libc::FIONREAD, &raw mut count) }?;
    Ok(count as usize)
}

/// Reads the next batch of a folder's names into `buffer`. `None` at the end.
pub(crate) fn read_names<'a>(
    folder: BorrowedFd,
    buffer: &'a mut [u8],
) -> Result<Option<impl Iterator<Item = &'a CStr> + use<'a>>> {
    const LENGTH_AT: usize = 16;
    const NAME_AT: usize = 19;
    // SAFETY: the kernel writes at most `buffer.len()` bytes.
    let filled = unsafe { syscall!(SYS_getdents64, folder.as_raw_fd(), buffer.as_mut_ptr(), buffer.len()) }?;
    let mut rest = &buffer[..filled as usize];
    let names = std::iter::from_fn(move || {
        let length = u16::from_ne_bytes([*rest.get(LENGTH_AT)?, *rest.get(LENGTH_AT + 1)?]);
        let (record, after) = rest.split_at_checked(length.into())?;
        rest = after;
        CStr::from_bytes_until_nul(record.get(NAME_AT..)?).ok()
    });
    Ok((filled > 0).then(|| names.filter(|name| *name != c"." && *name != c"..")))
}

/// Whether a file has this extended attribute, with the value 1.
pub(crate) fn is_marked(path: &std::path::Path, name: &CStr) -> bool {
    let mut value = [0u8; 1];
    // SAFETY: both names are C strings, and the kernel writes at most one byte.
    let read =
        |path: &CStr| unsafe { syscall!(SYS_getxattr, path.as_ptr(), name.as_ptr(), value.as_mut_ptr(), 1) };
    nix::NixPath::with_nix_path(path, read) == Ok(Ok(1)) && value == *b"1"
}

/// Whether no other descriptor, mapping or message refers to the file that is open read-only here.
pub(crate) fn is_last_reference(file: BorrowedFd) -> bool {
    try_lease(file, libc::F_WRLCK).is_ok()
}

/// Whether the file that is open read-only here is known to be open for writing elsewhere.
pub(crate) fn has_writer(file: BorrowedFd) -> bool {
    try_lease(file, libc::F_RDLCK) == Err(nix::errno::Errno::EAGAIN)
}

/// The kernel grants a lease only while no open conflicts with it.
fn try_lease(file: BorrowedFd, kind: i32) -> Result<()> {
    const F_SETSIG: i32 = 10;
    // SAFETY: no memory is passed.
    let fcntl = |command: i32, value: i32| unsafe { syscall!(SYS_fcntl, file.as_raw_fd(), command, value) };
    // Should such an open come meanwhile, the kernel sends a signal, and this one is ignored by default.
    fcntl(F_SETSIG, libc::SIGURG)?;
    fcntl(libc::F_SETLEASE, kind)?;
    fcntl(libc::F_SETLEASE, libc::F_UNLCK).map(drop)
}

/// Sets the times of the very file, link or not, behind a descriptor of any kind.
pub(crate) fn set_times(file: BorrowedFd, times: Option<&[[i64; 2]; 2]>) -> Result<()> {
    let times = times.map_or(std::ptr::null(), |times| times.as_ptr());
    // SAFETY: the kernel reads two timespecs, or none.
    unsafe { syscall!(SYS_utimensat, file.as_raw_fd(), c"".as_ptr(), times, libc::AT_EMPTY_PATH) }.map(drop)
}

pub(crate) fn is_readable(descriptor: BorrowedFd) -> bool {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}

/// One read of at most `most` bytes, which touches no more memory than it fills.
pub(crate) fn read_up_to(descriptor: impl AsFd, most: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(most);
    // SAFETY: the kernel writes at most the capacity, and says how much it has.
    unsafe {
        let length = syscall!(SYS_read, descriptor.as_fd().as_raw_fd(), bytes.as_mut_ptr(), most)?;
        bytes.set_len(length as usize);
    }
    Ok(bytes)
}

/// For a fork. `kept` is sorted.
pub(crate) fn close_all_but(kept: &[RawFd]) -> Result<()> {
    let mut first = 0;
    for next_kept in kept.iter().map(|descriptor| *descriptor as u32).chain([u32::MAX]) {
        if first < next_kept {
            // SAFETY: the owners of these descriptors live in the parent and are never dropped here.
            unsafe { syscall!(SYS_close_range, first, next_kept - 1, 0) }?;
        }
        first = next_kept.saturating_add(1);
    }
    Ok(())
}
