//! The input of a batch.

use crate::task::Lines;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use qharden_policy::error::{Error, Result, describe};
use qharden_policy::text::quoted;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

/// A wait for the next task that Ctrl-C can end.
struct Interruptible<'a>(File, BorrowedFd<'a>);

impl Read for Interruptible<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut watched =
            [self.0.as_fd(), self.1].map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
        poll(&mut watched, PollTimeout::NONE)?;
        if watched[1].any() == Some(true) {
            Err(io::Error::other("interrupted"))
        } else {
            self.0.read(buffer)
        }
    }
}

pub(super) fn open<'a>(path: &Path, interrupt: BorrowedFd<'a>) -> Result<Lines<'a>> {
    let file = if path == Path::new("-") {
        io::stdin().as_fd().try_clone_to_owned().map(File::from)
    } else {
        File::open(path)
    };
    file.and_then(|file| Lines::new(Interruptible(file, interrupt))).map_err(|cause| {
        Error::input(format!("cannot read the tasks in {}: {}", quoted(path), describe(cause)))
    })
}

/// How many tasks there are, where looking does not use them up.
pub(super) fn count(path: &Path) -> Option<u64> {
    let file = path.is_file().then(|| File::open(path).ok()).flatten()?;
    Some(Lines::new(file).ok()?.map_while(io::Result::ok).count() as u64)
}
