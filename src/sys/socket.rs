//! Messages with descriptors, and the loopback interface.

use super::fd::above_stdio;
use super::{adopt, syscall};
use nix::Result;
use nix::errno::Errno;

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

const MOST_DESCRIPTORS: usize = 16;

#[repr(C)]
struct Descriptors {
    header: libc::cmsghdr,
    numbers: [libc::c_int; MOST_DESCRIPTORS],
}

const fn control_length(descriptors: usize) -> usize {
    size_of::<libc::cmsghdr>() + descriptors * size_of::<libc::c_int>()
}

/// Sends one message. `key` goes into the two registers that `sendmsg` does not read.
pub(crate) fn send<'a>(
    socket: BorrowedFd,
    bytes: &[u8],
    attached: impl IntoIterator<Item = BorrowedFd<'a>>,
    key: [u64; 2],
) -> Result<()> {
    let mut data = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    // SAFETY: zeroes are valid for both structures, and all that they point to outlives the call.
    unsafe {
        let (mut message, mut control): (libc::msghdr, Descriptors) = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        for (index, descriptor) in attached.into_iter().enumerate() {
            *control.numbers.get_mut(index).ok_or(Errno::E2BIG)? = descriptor.as_raw_fd();
            control.header.cmsg_len = control_length(index + 1) as _;
        }
        if control.header.cmsg_len != 0 {
            (control.header.cmsg_level, control.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
            message.msg_controllen = control.header.cmsg_len as _;
            message.msg_control = (&raw mut control).cast();
        }
        let flags = libc::MSG_NOSIGNAL;
        syscall!(SYS_sendmsg, socket.as_raw_fd(), &raw const message, flags, 0, key[0], key[1]).map(drop)
    }
}

/// Both ends of a channel for messages, neither of them on 0, 1 or 2.
pub(crate) fn pair() -> Result<(OwnedFd, OwnedFd)> {
    use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
    let (one, other) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
    Ok((above_stdio(one)?, above_stdio(other)?))
}

/// Receives one message without waiting: its length (0 once the peer is gone) and its descriptor.
pub(crate) fn receive(socket: BorrowedFd, bytes: &mut [u8]) -> Result<(usize, Option<OwnedFd>)> {
    let mut data = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: zeroes are valid for both structures, the kernel keeps within the lengths given, and
    // a descriptor that it delivers is new.
    unsafe {
        let (mut message, mut control): (libc::msghdr, Descriptors) = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        message.msg_control = (&raw mut control).cast();
        message.msg_controllen = control_length(1) as _;
        let flags = libc::MSG_CMSG_CLOEXEC | libc::MSG_DONTWAIT;
        let length = syscall!(SYS_recvmsg, socket.as_raw_fd(), &raw mut message, flags)?;
        if message.msg_flags & libc::MSG_CTRUNC != 0 {
            return Err(Errno::EMFILE);
        }
        let has_descriptor = message.msg_controllen != 0 && control.header.cmsg_type == libc::SCM_RIGHTS;
        Ok((length as usize, has_descriptor.then(|| adopt(control.numbers[0].into()))))
    }
}

/// The network namespace that a socket was made in.
pub(crate) fn namespace_of(socket: BorrowedFd) -> Result<OwnedFd> {
    // SAFETY: the request takes no argument and returns a new descriptor.
    unsafe { Ok(adopt(syscall!(SYS_ioctl, socket.as_raw_fd(), libc::SIOCGSKNS, 0)?)) }
}

pub(crate) fn bring_loopback_up(socket: BorrowedFd) -> Result<()> {
    // SAFETY: zeroes are a valid ifreq, which is what SIOCSIFFLAGS reads.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        (request.ifr_name[0], request.ifr_name[1]) = (b'l' as _, b'o' as _);
        request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as _;
        syscall!(SYS_ioctl, socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request).map(drop)
    }
}
