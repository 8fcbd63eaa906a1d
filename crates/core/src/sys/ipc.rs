//! System V objects, as fixtures for probes.

use super::syscall;
use nix::Result;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Memory,
    Queue,
    Semaphore,
}

/// `flags` are those of `shmget`, `msgget` and `semget`.
pub fn get(kind: Kind, key: i32, flags: i32) -> Result<libc::c_long> {
    // SAFETY: no memory is passed.
    unsafe {
        match kind {
            Kind::Memory => syscall!(SYS_shmget, key, 1, flags),
            Kind::Queue => syscall!(SYS_msgget, key, flags),
            Kind::Semaphore => syscall!(SYS_semget, key, 1, flags),
        }
    }
}

pub fn remove(kind: Kind, id: libc::c_long) {
    // SAFETY: IPC_RMID reads no memory.
    let _ = unsafe {
        match kind {
            Kind::Memory => syscall!(SYS_shmctl, id, libc::IPC_RMID, 0),
            Kind::Queue => syscall!(SYS_msgctl, id, libc::IPC_RMID, 0),
            Kind::Semaphore => syscall!(SYS_semctl, id, 0, libc::IPC_RMID, 0),
        }
    };
}
