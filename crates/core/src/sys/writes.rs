//! The kernel's count of what a process has written, with all the children that it has waited for.

use nix::Result;
use nix::errno::Errno;
use std::os::fd::BorrowedFd;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Writes {
    pub calls: u64,
    /// The bytes that those calls took, for pipes and sockets too.
    pub passed: u64,
    /// The bytes of files on a disk that were changed, through mappings too.
    pub dirtied: u64,
}

impl Writes {
    /// From an open /proc/PID/io.
    pub fn read(file: BorrowedFd) -> Result<Self> {
        let mut buffer = [0; 512];
        let length = nix::sys::uio::pread(file, &mut buffer, 0)?;
        let text = std::str::from_utf8(&buffer[..length]).map_err(|_| Errno::EBADMSG)?;
        let number = |label: &str| {
            text.lines().find_map(|line| line.strip_prefix(label)?.parse().ok()).ok_or(Errno::EBADMSG)
        };
        Ok(Self { calls: number("syscw: ")?, passed: number("wchar: ")?, dirtied: number("write_bytes: ")? })
    }
}
