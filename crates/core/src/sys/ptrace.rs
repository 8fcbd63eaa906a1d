//! Tracing, without reading or writing a register, so that it is the same on every architecture.

use super::syscall;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

/// Attaches the calling thread to a process and all that it will start. They die with that thread.
pub fn seize(pid: i32) -> Result<()> {
    use libc::*;
    let follow = PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC;
    let options = follow | PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL;
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_ptrace, PTRACE_SEIZE, pid, 0, options) }.map(drop)
}

/// Keeps a thread from running any more of its own code until the calling thread exits. It gets no signal.
pub fn hold(thread: i32) -> Result<()> {
    // SAFETY: no memory is passed.
    unsafe {
        syscall!(SYS_ptrace, libc::PTRACE_SEIZE, thread, 0, 0)?;
        syscall!(SYS_ptrace, libc::PTRACE_INTERRUPT, thread, 0, 0).map(drop)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Gone,
    /// The filter has handed a call over, before it runs.
    Entry,
    Exit,
    Execed,
    /// Stopped as by SIGSTOP, which must last until SIGCONT.
    GroupStop,
    Signal(i32),
    Other,
}

/// The next event of a thread that the calling thread traces. ECHILD once none is left.
pub fn next_event(waits: bool) -> Result<Option<(i32, Event)>> {
    let (mut status, flags) = (0, libc::__WALL | libc::__WNOTHREAD | if waits { 0 } else { libc::WNOHANG });
    // SAFETY: the kernel writes one int.
    let thread = unsafe { syscall!(SYS_wait4, -1, &raw mut status, flags, 0) }?;
    let event = match (status >> 16, libc::WSTOPSIG(status)) {
        _ if !libc::WIFSTOPPED(status) => Event::Gone,
        (0, signal) if signal == libc::SIGTRAP | 0x80 => Event::Exit,
        (0, signal) => Event::Signal(signal),
        (libc::PTRACE_EVENT_SECCOMP, _) => Event::Entry,
        (libc::PTRACE_EVENT_EXEC, _) => Event::Execed,
        (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => Event::GroupStop,
        _ => Event::Other,
    };
    Ok((thread != 0).then_some((thread as i32, event)))
}

/// Lets a thread go on from `event`, as it would have untraced.
pub fn resume(thread: i32, event: Event, stops_at_exit: bool) -> Result<()> {
    let request = if stops_at_exit { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT };
    let (request, signal) = match event {
        Event::GroupStop => (libc::PTRACE_LISTEN, 0),
        Event::Signal(signal) => (request, signal),
        _ => (request, 0),
    };
    // SAFETY: no memory is passed.
    unsafe { syscall!(SYS_ptrace, request, thread, 0, signal) }.map(drop)
}

/// At an entry, the call's number and arguments. At an exit, the first word is its result.
pub fn call_info(thread: i32) -> Result<(i64, [u64; 6])> {
    const GET_SYSCALL_INFO: i32 = 0x420e;
    let mut words = [0u64; 11];
    // SAFETY: the kernel writes at most the size that it is given.
    unsafe { syscall!(SYS_ptrace, GET_SYSCALL_INFO, thread, size_of_val(&words), words.as_mut_ptr()) }?;
    let [_, _, _, first, args @ .., _] = words;
    Ok((first as i64, args))
}

/// Reads a thread's memory. A read that runs into an unmapped page fails whole, so keep within one.
pub fn read_memory(thread: i32, address: u64, buffer: &mut [u8]) -> Result<usize> {
    use nix::sys::uio::{RemoteIoVec, process_vm_readv};
    let remote = [RemoteIoVec { base: address as usize, len: buffer.len() }];
    match process_vm_readv(
        nix::unistd::Pid::from_raw(thread),
        &mut [std::io::IoSliceMut::new(buffer)],
        &remote,
    ) {
        // This way is slower, and open to a root who has only the program's file ids.
        Err(Errno::EPERM | Errno::ENOSYS) => {
            let memory = open(
                format!("/proc/{thread}/mem").as_str(),
                OFlag::O_RDONLY | OFlag::O_CLOEXEC,
                Mode::empty(),
            )?;
            nix::sys::uio::pread(memory, buffer, address as i64)
        }
        read => read,
    }
}

pub fn read_string(thread: i32, mut address: u64) -> Option<Vec<u8>> {
    const CHUNK: u64 = 256;
    let mut text = Vec::new();
    while text.len() <= libc::PATH_MAX as usize {
        let mut buffer = [0; CHUNK as usize];
        let wanted = (4096 - address % 4096).min(CHUNK) as usize;
        let length = read_memory(thread, address, &mut buffer[..wanted]).ok().filter(|length| *length > 0)?;
        let end = buffer[..length].iter().position(|byte| *byte == 0);
        text.extend_from_slice(&buffer[..end.unwrap_or(length)]);
        if end.is_some() {
            return Some(text);
        }
        address += length as u64;
    }
    None
}
