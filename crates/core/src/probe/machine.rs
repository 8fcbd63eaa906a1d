//! Carries out a probe. It allocates nothing, and it reports through shared memory, so it needs no syscall but those
//! that it is told to make.

use crate::probe::{Arg, BUFFER_BYTES, Fact, MOST_DRY_CALLS, Op, Progress, ROUND, Role, SLOTS};
use crate::sys::{self, syscall};
use nix::errno::Errno;
use std::ffi::{CString, c_void};
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering::SeqCst};

const THREAD_STACK: usize = 512 << 10;
const LONGEST_WAIT_NS: u64 = 55_000_000_000;

#[repr(C)]
pub struct Record {
    progress: AtomicU64,
    arrivals: AtomicU64,
    /// For each dry call, its errno, or 0.
    answers: [AtomicU16; MOST_DRY_CALLS],
}

const _: () = assert!(size_of::<Record>() == crate::probe::RECORD_BYTES);

impl Record {
    pub const ANSWERS_AT: usize = std::mem::offset_of!(Record, answers);

    /// Maps a file of this size, or fresh shared memory, for the rest of the process's life.
    pub fn map(file: Option<BorrowedFd>) -> nix::Result<&'static Self> {
        let (flags, file) = file.map_or((libc::MAP_ANONYMOUS, -1), |file| (0, file.as_raw_fd()));
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: any bytes are a valid record, and the mapping is never removed.
        unsafe {
            Ok(&*(syscall!(SYS_mmap, 0, size_of::<Self>(), protection, flags | libc::MAP_SHARED, file, 0)?
                as *const Self))
        }
    }

    fn progress(&self) -> Progress {
        Progress::unpack(self.progress.load(SeqCst))
    }

    /// Only the first verdict counts.
    fn conclude(&self, verdict: Progress) {
        let _ = self.progress.compare_exchange(Progress::Running.pack(), verdict.pack(), SeqCst, SeqCst);
    }
}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub record: &'a Record,
    pub environment: &'a [CString],
    /// The launcher's key, with which a forked part can exit under any filter.
    pub key: [u64; 2],
    /// What slot 0 starts as.
    pub first_slot: i64,
    /// Told when the process is about to be replaced.
    pub before_exec: fn(),
}

struct Machine<'a> {
    context: Context<'a>,
    slots: [i64; SLOTS],
    buffer: [u8; BUFFER_BYTES],
}

/// What a new thread finds at the top of its stack.
#[repr(align(16))]
struct ThreadStart<'a>(Context<'a>, [i64; SLOTS], &'a [Op]);

/// Gives the process over to a probe, as an exec would to a program. `conclude` is told how far it got.
pub fn become_probe(ops: &[Op], context: Context, conclude: fn(Progress)) -> ! {
    // SAFETY: the process ends here.
    conclude(unsafe { run(ops, context) });
    sys::process::exit(0)
}

/// # Safety
/// It makes whatever calls `ops` names, so the process must not go on afterwards.
pub(crate) unsafe fn run(ops: &[Op], context: Context) -> Progress {
    context.record.progress.store(Progress::Running.pack(), SeqCst);
    if run_part(ops, context, std::array::from_fn(|slot| if slot == 0 { context.first_slot } else { 0 })) {
        context.record.conclude(Progress::Finished);
    }
    context.record.progress()
}

fn run_part(ops: &[Op], context: Context, slots: [i64; SLOTS]) -> bool {
    let result = Machine { context, slots, buffer: [0; BUFFER_BYTES] }.all(ops);
    result.map_err(|verdict| context.record.conclude(verdict)).is_ok()
}

fn judge(result: nix::Result<i64>, number: i64, role: Role) -> Result<i64, Progress> {
    use Errno::*;
    let call = Some(number as u32);
    match (result, role) {
        (Ok(value), _) => Ok(value),
        (Err(_), Role::Optional) => Ok(-1),
        (
            Err(EINVAL | EFAULT | EBADF | ENOENT | ESRCH | ENOTTY | ENXIO | ENOEXEC | E2BIG | ENODEV),
            Role::Reach,
        ) => Ok(-1),
        (Err(errno), Role::Setup) => Err(Progress::SetupRefused { call, errno: errno as i32 }),
        (Err(errno), _) => Err(Progress::Refused { call, errno: errno as i32 }),
    }
}

fn raw(number: i64, [a, b, c, d, e, f]: [i64; 6]) -> nix::Result<i64> {
    // SAFETY: the catalogue passes the kernel only the buffer, its own bytes, its own mappings and
    // addresses that are not mapped.
    Errno::result(unsafe { libc::syscall(number, a, b, c, d, e, f) })
}

impl Machine<'_> {
    fn all(&mut self, ops: &[Op]) -> Result<(), Progress> {
        ops.iter().try_for_each(|op| self.one(op))
    }

    fn one(&mut self, op: &Op) -> Result<(), Progress> {
        const NOT_SO: Progress = Progress::Refused { call: None, errno: 0 };
        match op {
            Op::Call { number, args, role, save } => {
                let registers =
                    if *role == Role::Setup && args.len() <= 4 { self.keyed([0; 4]) } else { [0; 6] };
                let (mut registers, mut text) = (registers, [0; 128]);
                for (register, arg) in registers.iter_mut().zip(args) {
                    *register = self.value(arg, &mut text);
                }
                let result = judge(raw((*number).into(), registers), (*number).into(), *role)?;
                save.inspect(|slot| self.save(*slot, result));
            }
            Op::Require(fact) => self.is_so(fact).then_some(()).ok_or(NOT_SO)?,
            Op::Repeat { times, body } => {
                for _ in 0..*times {
                    self.save(ROUND, self.slot(ROUND) + 1);
                    self.all(body)?;
                }
            }
            Op::Fork { body, role } => {
                if judge(raw(libc::SYS_clone, [libc::SIGCHLD.into(), 0, 0, 0, 0, 0]), libc::SYS_clone, *role)?
                    == 0
                {
                    run_part(body, self.context, self.slots);
                    sys::process::exit_with_key(0, self.context.key);
                }
            }
            Op::Thread { body, role } => self.thread(body, *role)?,
            Op::Load { slot, offset } => {
                let bytes = self.buffer.get(*offset..).and_then(<[u8]>::first_chunk);
                self.save(*slot, bytes.map_or(-1, |bytes| i32::from_ne_bytes(*bytes).into()));
            }
            Op::Touch { slot, bytes } => {
                for offset in (0..*bytes as i64).step_by(4096) {
                    // SAFETY: the slot holds a writable mapping of at least `bytes`.
                    unsafe { ((self.slot(*slot) + offset) as *mut u8).write_volatile(1) };
                }
            }
            Op::Burn { milliseconds } => self.burn(*milliseconds)?,
            Op::Arrive => drop(self.context.record.arrivals.fetch_add(1, SeqCst)),
            Op::Await(count) => self.await_arrivals(*count)?,
            Op::Exec { program, argument } => return Err(self.exec(program, argument.as_ref())),
            Op::LegacyEntry => legacy_getpid().then_some(()).ok_or(NOT_SO)?,
            Op::Dry(calls) => {
                for ((number, args), answer) in calls.iter().zip(&self.context.record.answers) {
                    let result = raw((*number).into(), args.map(|arg| arg as i64));
                    // The list starts with getpid: if that one ran, so would the rest.
                    if result.is_ok_and(|value| value != 0) {
                        return Err(Progress::SetupRefused { call: Some(*number), errno: 0 });
                    }
                    answer.store(result.err().map_or(0, |_| Errno::last_raw() as u16), SeqCst);
                }
            }
        }
        Ok(())
    }

    /// With the key, a probe can wait and observe under any filter. Attempts never carry it.
    fn keyed(&self, [a, b, c, d]: [i64; 4]) -> [i64; 6] {
        [a, b, c, d, self.context.key[0] as i64, self.context.key[1] as i64]
    }

    fn burn(&self, milliseconds: u64) -> Result<(), Progress> {
        let mut used = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        while ((used.tv_sec * 1000 + used.tv_nsec / 1_000_000) as u64) < milliseconds {
            (0..10_000).for_each(|round| _ = std::hint::black_box(round));
            let args = self.keyed([libc::CLOCK_THREAD_CPUTIME_ID.into(), &raw mut used as i64, 0, 0]);
            judge(raw(libc::SYS_clock_gettime, args), libc::SYS_clock_gettime, Role::Setup)?;
        }
        Ok(())
    }

    fn slot(&self, slot: u8) -> i64 {
        self.slots.get(usize::from(slot)).copied().unwrap_or(-1)
    }

    fn save(&mut self, slot: u8, value: i64) {
        if let Some(place) = self.slots.get_mut(usize::from(slot)) {
            *place = value;
        }
    }

    fn value(&mut self, arg: &Arg, text: &mut [u8; 128]) -> i64 {
        match arg {
            Arg::Number(number) => *number,
            Arg::Slot(slot) => self.slot(*slot),
            Arg::Bytes(bytes) => bytes.as_ptr() as i64,
            Arg::Buffer => self.buffer.as_mut_ptr() as i64,
            Arg::Numbered { before, slot, after } => {
                let _ = write!(&mut text[..127], "{before}{}{after}", self.slot(*slot));
                text.as_ptr() as i64
            }
        }
    }

    fn is_so(&self, fact: &Fact) -> bool {
        let word = |offset: usize| {
            self.buffer.get(offset..).and_then(<[u8]>::first_chunk).map(|bytes| u64::from_ne_bytes(*bytes))
        };
        let holds = |all: &[u8], part: &[u8]| all.windows(part.len().max(1)).any(|window| window == part);
        match fact {
            Fact::SlotIs { slot, one_of } => one_of.contains(&self.slot(*slot)),
            Fact::WordIs { offset, value } => word(*offset) == Some(*value),
            Fact::WordIsSet { offset } => word(*offset) != Some(0),
            Fact::BufferHolds(part) => holds(&self.buffer, part),
            Fact::EnvironmentHolds(part) => {
                self.context.environment.iter().any(|entry| holds(entry.as_bytes(), part))
            }
        }
    }

    fn thread(&self, body: &[Op], role: Role) -> Result<(), Progress> {
        extern "C" fn start(at: *mut c_void) -> i32 {
            // SAFETY: written below, above the stack that this thread uses.
            let ThreadStart(context, slots, body) = unsafe { at.cast::<ThreadStart>().read() };
            run_part(body, context, slots);
            0
        }
        use libc::{CLONE_FILES, CLONE_FS, CLONE_SIGHAND, CLONE_SYSVSEM, CLONE_THREAD, CLONE_VM};
        let anonymous = [0, THREAD_STACK as i64, 3, (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS).into(), -1, 0];
        let stack = judge(raw(libc::SYS_mmap, anonymous), libc::SYS_mmap, Role::Setup)?;
        let flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM;
        // SAFETY: the stack is never unmapped, and what the thread borrows lasts until the process exits.
        let started = unsafe {
            let top = ((stack as usize + THREAD_STACK) as *mut ThreadStart).sub(1);
            top.write(ThreadStart(self.context, self.slots, body));
            libc::clone(start, top.cast(), flags, top.cast())
        };
        judge(Errno::result(started.into()), libc::SYS_clone, role).map(drop)
    }

    /// Longer as a wait goes on: on a slow host, many waiters would take the time of the one that they wait for.
    fn pause(&self, waited_ns: u64) -> Result<i64, Progress> {
        let tv_nsec = (waited_ns / 8).clamp(2_000_000, 200_000_000) as i64;
        let length = libc::timespec { tv_sec: 0, tv_nsec };
        let args = self.keyed([libc::CLOCK_MONOTONIC.into(), 0, &raw const length as i64, 0]);
        judge(raw(libc::SYS_clock_nanosleep, args), libc::SYS_clock_nanosleep, Role::Setup)
    }

    fn await_arrivals(&self, count: u64) -> Result<(), Progress> {
        let (record, start) = (self.context.record, sys::now());
        while record.arrivals.load(SeqCst) < count {
            let waited_ns = sys::now() - start;
            if record.progress() != Progress::Running || waited_ns > LONGEST_WAIT_NS {
                return Err(Progress::GAVE_UP);
            }
            self.pause(waited_ns)?;
        }
        Ok(())
    }

    fn exec(&mut self, program: &Arg, argument: Option<&Arg>) -> Progress {
        let mut text = [0; 128];
        let argv = [
            self.value(program, &mut text),
            argument.map_or(0, |argument| self.value(argument, &mut text)),
            0,
        ];
        self.context.record.progress.store(Progress::Execing.pack(), SeqCst);
        (self.context.before_exec)();
        let try_once = || raw(libc::SYS_execve, [argv[0], argv.as_ptr() as i64, 0, 0, 0, 0]).err();
        // A process that another probe forked meanwhile may hold the file open for writing.
        let is_busy = |errno: &Option<Errno>| *errno == Some(Errno::ETXTBSY) && self.pause(0).is_ok();
        let errno =
            (0..1000).map(|_| try_once()).find(|errno| !is_busy(errno)).flatten().unwrap_or(Errno::ETXTBSY)
                as i32;
        self.context.record.progress.store(Progress::Running.pack(), SeqCst);
        Progress::Refused { call: Some(libc::SYS_execve as u32), errno }
    }
}

#[cfg(target_arch = "x86_64")]
fn legacy_getpid() -> bool {
    let mut result: i32 = 20;
    // SAFETY: getpid takes and changes nothing; old kernels clear r8 to r11 on this path.
    unsafe {
        std::arch::asm!("int 0x80", inout("eax") result, out("r8") _, out("r9") _, out("r10") _, out("r11") _)
    };
    result > 0
}

#[cfg(not(target_arch = "x86_64"))]
fn legacy_getpid() -> bool {
    false
}
