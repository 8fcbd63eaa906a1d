//! A compact way to write probes.

use qharden_core::probe::{Arg, BUFFER_BYTES, Fact, Op, Role};
use qharden_policy::tables::Arch;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(super) const HERE: i32 = libc::AT_FDCWD;
/// The flags with which libc creates a file in /dev/shm.
pub(super) const AS_SHM_OPEN: i32 = libc::O_RDWR | libc::O_CREAT | libc::O_NOFOLLOW;
/// The slot in which [`Script::keep`] saves a result.
pub(super) const KEPT: Arg = Arg::Slot(0);

pub(super) trait IntoArg {
    fn into_arg(self) -> Arg;
}

macro_rules! arguments {
    ($($kind:ty),* => $convert:expr) => {
        $(impl IntoArg for $kind {
            fn into_arg(self) -> Arg {
                let convert: fn(Self) -> Arg = $convert;
                convert(self)
            }
        })*
    };
}
arguments!(Arg => |arg| arg);
arguments!(i64 => Arg::Number);
arguments!(i32, u32, u64, usize => |number| Arg::Number(number as i64));
arguments!(&str, &Path, &PathBuf => |path| Arg::Bytes([Path::new(path).as_os_str().as_bytes(), b"\0"].concat()));

/// A syscall and its arguments, as in `call!(openat(HERE, "file", O_RDONLY))`.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        (stringify!($name), vec![$($crate::verify::script::IntoArg::into_arg($argument)),*])
    };
}
pub(super) use call;

pub(super) type Call = (&'static str, Vec<Arg>);

#[derive(Clone, Debug, Default)]
pub(super) struct Script(pub(super) Vec<Op>);

impl Script {
    pub(super) fn op(&mut self, op: Op) -> &mut Self {
        self.0.push(op);
        self
    }

    pub(super) fn call(&mut self, (name, args): Call, role: Role) -> &mut Self {
        let number = Arch::NATIVE.number(name).expect("probes name syscalls of this architecture");
        self.op(Op::Call { number, args, role, save: None })
    }

    pub(super) fn setup(&mut self, call: Call) -> &mut Self {
        self.call(call, Role::Setup)
    }

    pub(super) fn attempt(&mut self, call: Call) -> &mut Self {
        self.call(call, Role::Attempt)
    }

    /// Saves the last call's result as [`KEPT`].
    pub(super) fn keep(&mut self) -> &mut Self {
        self.keep_in(0)
    }

    pub(super) fn keep_in(&mut self, slot: u8) -> &mut Self {
        if let Some(Op::Call { save, .. }) = self.0.last_mut() {
            *save = Some(slot);
        }
        self
    }

    pub(super) fn require(&mut self, fact: Fact) -> &mut Self {
        self.op(Op::Require(fact))
    }

    fn part(write: impl FnOnce(&mut Script)) -> Vec<Op> {
        let mut part = Script::default();
        write(&mut part);
        part.0
    }

    pub(super) fn repeat(&mut self, times: u64, write: impl FnOnce(&mut Script)) -> &mut Self {
        self.op(Op::Repeat { times, body: Self::part(write) })
    }

    pub(super) fn fork(&mut self, role: Role, write: impl FnOnce(&mut Script)) -> &mut Self {
        self.op(Op::Fork { body: Self::part(write), role })
    }

    pub(super) fn thread(&mut self, role: Role, write: impl FnOnce(&mut Script)) -> &mut Self {
        self.op(Op::Thread { body: Self::part(write), role })
    }

    pub(super) fn open(&mut self, path: impl IntoArg, flags: i32, role: Role) -> &mut Self {
        self.call(call!(openat(HERE, path, flags | libc::O_NOCTTY, 0o700)), role).keep()
    }

    /// Opens a file and requires `text` in it.
    pub(super) fn find_in(&mut self, path: impl IntoArg, text: &str) -> &mut Self {
        self.open(path, libc::O_RDONLY, Role::Attempt).attempt(call!(read(KEPT, Arg::Buffer, BUFFER_BYTES)));
        self.require(Fact::BufferHolds(text.into()))
    }

    /// Requires that the last `stat` into the buffer described this very file of the host.
    pub(super) fn require_same(&mut self, file: &std::fs::Metadata) -> &mut Self {
        self.require(Fact::WordIs { offset: std::mem::offset_of!(libc::stat, st_ino), value: file.ino() });
        self.require(Fact::WordIs { offset: std::mem::offset_of!(libc::stat, st_dev), value: file.dev() })
    }

    pub(super) fn stat_kept(&mut self, role: Role) -> &mut Self {
        self.call(call!(newfstatat(KEPT, "", Arg::Buffer, libc::AT_EMPTY_PATH)), role)
    }

    /// Writes this many zeroes. The last goes alone, so that a short write cannot hide a refusal.
    pub(super) fn write(&mut self, descriptor: Arg, bytes: u64) -> &mut Self {
        self.write_as(Role::Attempt, descriptor, bytes)
    }

    pub(super) fn write_as(&mut self, role: Role, descriptor: Arg, bytes: u64) -> &mut Self {
        let (chunk, body) = (BUFFER_BYTES as u64, bytes.saturating_sub(1));
        let write = |length: u64| call!(write(descriptor.clone(), Arg::Buffer, length));
        self.repeat(body / chunk, |part| _ = part.call(write(chunk), role));
        self.call(write(body % chunk), role).call(write(bytes.min(1)), role)
    }

    pub(super) fn sleep(&mut self, milliseconds: u64) -> &mut Self {
        let time = [milliseconds / 1000, milliseconds % 1000 * 1_000_000].map(u64::to_ne_bytes);
        self.setup(call!(clock_nanosleep(libc::CLOCK_MONOTONIC, 0, Arg::Bytes(time.concat()), 0)))
    }

    pub(super) fn ignore(&mut self, signal: i32) -> &mut Self {
        let action = [libc::SIG_IGN as u64, 0, 0, 0].map(u64::to_ne_bytes);
        self.setup(call!(rt_sigaction(signal, Arg::Bytes(action.concat()), 0, 8)))
    }
}
