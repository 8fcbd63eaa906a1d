//! Messages, each with any number of descriptors, over a stream socket. A message is its length and then its bytes.

use crate::sys::socket::{self, MOST_DESCRIPTORS};
use nix::Result;
use nix::errno::Errno;
use nix::sys::socket::{SockType, setsockopt, sockopt};
use nix::sys::time::TimeVal;
use serde::{Serialize, de::DeserializeOwned};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// The kernel keeps a message of a few KiB in one piece, so several threads can send such at once.
#[derive(Debug)]
pub struct Channel {
    socket: OwnedFd,
    longest: u64,
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self { socket, longest: u64::MAX }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Channel {
    pub(crate) fn pair() -> Result<(Self, OwnedFd)> {
        socket::pair(SockType::Stream).map(|(ours, theirs)| (ours.into(), theirs))
    }

    /// From now on, receiving fails if a message is longer than this, or if any part of it takes a second to come.
    pub fn distrust(&mut self, longest: u64) -> Result<()> {
        self.longest = longest;
        setsockopt(&self.socket, sockopt::ReceiveTimeout, &TimeVal::new(1, 0))
    }

    pub fn send(&self, message: &impl Serialize, attached: &[BorrowedFd]) -> Result<()> {
        self.send_bytes(&postcard::to_stdvec(message).map_err(|_| Errno::EINVAL)?, attached)
    }

    /// Makes no copy of `bytes`, which must not be empty: empty messages carry the descriptors that one cannot.
    pub fn send_bytes(&self, bytes: &[u8], mut attached: &[BorrowedFd]) -> Result<()> {
        while attached.len() > MOST_DESCRIPTORS {
            socket::send(self.as_fd(), [&[0; 8], &[]], &attached[..MOST_DESCRIPTORS], [0; 2])?;
            attached = &attached[MOST_DESCRIPTORS..];
        }
        socket::send(self.as_fd(), [&(bytes.len() as u64).to_ne_bytes(), bytes], attached, [0; 2])
    }

    /// Waits for a message. EPIPE once the other end has hung up.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        let (bytes, attached) = self.receive_bytes()?;
        Ok((postcard::from_bytes(&bytes).map_err(|_| Errno::EBADMSG)?, attached))
    }

    /// EMFILE if its descriptors found no room, after which the next message can still be read.
    pub fn receive_bytes(&self) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
        let (mut length, mut attached, mut is_whole) = ([0; 8], Vec::new(), true);
        let mut fill = |mut rest: &mut [u8]| {
            while !rest.is_empty() {
                match socket::receive(self.as_fd(), rest, &mut attached)? {
                    (0, _) => return Err(Errno::EPIPE),
                    (count, had_room) => (rest, is_whole) = (&mut rest[count..], is_whole && had_room),
                }
            }
            Ok(())
        };
        while length == [0; 8] {
            fill(&mut length)?;
            if u64::from_ne_bytes(length) > self.longest || (length == [0; 8] && self.longest < u64::MAX) {
                return Err(Errno::EMSGSIZE);
            }
        }
        let mut bytes = vec![0; u64::from_ne_bytes(length) as usize];
        fill(&mut bytes)?;
        if is_whole { Ok((bytes, attached)) } else { Err(Errno::EMFILE) }
    }

    /// Unlike closing, this works although a fork of this process holds a copy.
    pub fn hang_up(&self) {
        let _ = nix::sys::socket::shutdown(self.socket.as_raw_fd(), nix::sys::socket::Shutdown::Both);
    }
}
