//! A process for probes to aim at. It blocks every signal, so that one sent to it stays visible, and it ends with its owner.

use super::harness::SECRET_VARIABLE;
use qharden_core::channel::Channel;
use qharden_core::helper::Helper;
use qharden_core::spec::Ids;
use qharden_core::sys::{self, fd, identity};
use std::os::fd::{AsFd, OwnedFd};

const LIFETIME_NS: u64 = 60_000_000_000;

qharden_core::helper!(BYSTANDER, c"probe-bystander", main);

/// Returns once it runs as `user`.
pub(super) fn start(user: Option<Ids>) -> nix::Result<Helper> {
    let bystander = BYSTANDER.start(&[SECRET_VARIABLE])?;
    bystander.channel.send(&user, &[])?;
    bystander.channel.receive_bytes().map(|_| bystander)
}

fn main(channel: Channel, owner: OwnedFd) -> i32 {
    let wait = || {
        channel.receive::<Option<Ids>>()?.0.map(identity::become_user).transpose()?;
        nix::sys::prctl::set_dumpable(true)?;
        channel.send_bytes(b".", &[])?;
        fd::await_readable([owner.as_fd()], Some(sys::now() + LIFETIME_NS))
    };
    wait().map_or(1, |_| 0)
}
