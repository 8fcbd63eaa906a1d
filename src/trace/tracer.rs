//! A thread that traces one step.
//!
//! The filter stops each call once, before it runs. A second stop, for the result, is asked for only
//! where the result could teach something new.

use super::operands::{self, Operand};
use super::shape::Shape;
use super::tracee::{self, Named, Resolved, Root};
use super::{Failure, Target, Trace, Use, loaders};
use crate::plan::Tracing;
use crate::plan::paths::View;
use crate::policy::Access;
use crate::policy::syscalls::{Call, Verdict};
use crate::policy::tables::Arch;
use crate::sys::{self, ptrace, ptrace::Event};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::sync_channel;
use std::thread::JoinHandle;

const MOST_INTERPRETERS: usize = 5;
/// How many are at work in this process.
static TRACERS: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Setting {
    pub(crate) tracing: Tracing,
    pub(crate) view: View,
    pub(crate) scratch: PathBuf,
    pub(crate) script: Option<PathBuf>,
}

pub(crate) struct Tracer(JoinHandle<nix::Result<Trace>>);

impl Tracer {
    /// Returns once `pid`, which must be waiting to start, is traced.
    pub(crate) fn attach(pid: i32, setting: Setting) -> io::Result<Self> {
        let (sender, attached) = sync_channel(1);
        let thread = std::thread::Builder::new().name("qharden-tracer".to_owned()).spawn(move || {
            let root = ptrace::seize(pid).and_then(|()| {
                open(format!("/proc/{pid}/root").as_str(), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
            });
            let _ = sender.send(root.as_ref().map(drop).map_err(|errno| *errno));
            let (trace, pending, alive) = Default::default();
            let state =
                State { setting, root: Root(root?), trace, pending, alive, cores: crate::workers::cores() };
            TRACERS.fetch_add(1, Relaxed);
            let followed = state.follow();
            TRACERS.fetch_sub(1, Relaxed);
            followed
        })?;
        attached.recv().map_err(io::Error::other)??;
        Ok(Self(thread))
    }

    /// Call this once no traced process is left.
    pub(crate) fn finish(self) -> io::Result<Trace> {
        Ok(self.0.join().map_err(|_| io::Error::other("the tracer panicked"))??)
    }
}

/// A call whose result is awaited.
struct Pending {
    syscall: &'static str,
    paths: Vec<(Resolved, Use)>,
    address: Option<std::net::SocketAddr>,
}

struct State {
    setting: Setting,
    root: Root,
    trace: Trace,
    pending: HashMap<i32, Pending>,
    alive: HashSet<i32>,
    cores: usize,
}

impl State {
    fn follow(mut self) -> nix::Result<Trace> {
        loop {
            let (thread, event) = match self.next_event() {
                Err(Errno::ECHILD) => return Ok(self.trace),
                Err(Errno::EINTR) => continue,
                next => next?,
            };
            match self.attend(thread, event) {
                // It was killed meanwhile, and its end is the next thing to be heard of it.
                Ok(()) | Err(Errno::ESRCH) => {}
                Err(errno) => return Err(errno),
            }
        }
    }

    /// Waking an idle core costs more than most calls do. So while one is spare, the tracer stays awake a little.
    fn next_event(&self) -> nix::Result<(i32, Event)> {
        const AWAKE_NS: u64 = 100_000;
        let has_spare_core = TRACERS.load(Relaxed) + self.alive.len() <= self.cores;
        let until = sys::now() + if has_spare_core { AWAKE_NS } else { 0 };
        loop {
            if let Some(event) = ptrace::next_event(sys::now() >= until)? {
                return Ok(event);
            }
        }
    }

    fn attend(&mut self, thread: i32, event: Event) -> nix::Result<()> {
        match event {
            Event::Gone => {
                self.pending.remove(&thread);
                self.alive.remove(&thread);
                return Ok(());
            }
            Event::Entry => self.enter(thread)?,
            Event::Exit => self.leave(thread)?,
            Event::Execed => {
                self.pending.remove(&thread);
                for program in tracee::executed_path(thread)
                    .iter()
                    .flat_map(|path| self.programs(path))
                    .collect::<Vec<_>>()
                {
                    self.succeeded(program, Use::Execute);
                }
            }
            _ => {}
        }
        if self.alive.insert(thread) {
            self.trace.most_tasks = self.trace.most_tasks.max(self.alive.len() as u64);
        }
        ptrace::resume(thread, event, self.pending.contains_key(&thread))
    }

    /// A program, and each interpreter that the kernel needs for it.
    fn programs(&self, path: &Path) -> Vec<Resolved> {
        let next = |program: &Resolved| {
            let file =
                self.root.open(&program.real, OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY).ok()?;
            loaders::of(&file.into())
                .filter(|loader| loader.is_absolute())
                .map(|loader| self.root.resolve(&loader, true))
        };
        std::iter::successors(Some(self.root.resolve(path, true)), next).take(1 + MOST_INTERPRETERS).collect()
    }

    fn enter(&mut self, thread: i32) -> nix::Result<()> {
        let (number, args) = ptrace::call_info(thread)?;
        let call = Call { audit_arch: Arch::NATIVE.audit_id(), number: number as u32, args };
        let Some(shape) = Shape::of(&call, Verdict::Allow, self.setting.tracing.base()) else {
            return Ok(());
        };
        self.trace.calls_made += 1;
        self.trace.record_call(shape, || None);
        self.note_sizes(shape.syscall, &args);

        let wants_failures = matches!(self.setting.tracing, Tracing::Failures);
        let mut pending = Pending { syscall: shape.syscall, paths: Vec::new(), address: None };
        for Operand { name, usage } in operands::of(shape.syscall, &args).into_iter().flatten() {
            match tracee::read_name(thread, name) {
                Some(Named::Path(path)) if shape.syscall.starts_with("exec") => {
                    let programs = if wants_failures { self.programs(&path) } else { Vec::new() };
                    pending.paths.extend(programs.into_iter().map(|program| (program, usage)));
                }
                Some(Named::Path(path)) => {
                    let follows = operands::follows_last_link(shape.syscall, usage);
                    pending.paths.push((self.root.resolve(&path, follows), usage));
                }
                Some(Named::Address(address)) => pending.address = Some(address),
                None => {}
            }
        }
        if wants_failures || pending.paths.iter().any(|(path, usage)| self.is_news(path, *usage)) {
            self.pending.insert(thread, pending);
        }
        Ok(())
    }

    /// What comes and goes between two of the supervisor's samples.
    fn note_sizes(&mut self, syscall: &str, args: &[u64; 6]) {
        let trace = &mut self.trace;
        match syscall {
            "fstat" | "newfstatat" if args[0] as i32 > 0 => {
                trace.most_descriptors = trace.most_descriptors.max(u64::from(args[0] as u32) + 1)
            }
            "truncate" | "ftruncate" if args[1] as i64 > 0 => {
                trace.longest_file = trace.longest_file.max(args[1])
            }
            _ => {}
        }
    }

    fn is_hosts(&self, path: &Path) -> bool {
        self.setting.view.has_link(path)
    }

    fn runs_scratch(&self, path: &Path, usage: Use) -> bool {
        let is_file = || self.root.open(path, OFlag::O_PATH | OFlag::O_DIRECTORY).is_err();
        path.starts_with(&self.setting.scratch)
            && (usage == Use::Execute || (usage == Use::Ask(Access::Execute) && is_file()))
            && !self.is_hosts(path)
    }

    fn is_news(&self, path: &Resolved, usage: Use) -> bool {
        let is_new_use = match self.is_hosts(&path.real) {
            true => !self.trace.used.contains(&(path.real.clone(), usage)),
            false => self.runs_scratch(&path.real, usage) && !self.trace.scratch_uses.contains(&usage),
        };
        is_new_use || path.links.iter().any(|link| self.is_hosts(&link.0) && !self.trace.links.contains(link))
    }

    fn leave(&mut self, thread: i32) -> nix::Result<()> {
        let Some(Pending { syscall, paths, address }) = self.pending.remove(&thread) else {
            return Ok(());
        };
        let errno = match ptrace::call_info(thread)?.0 {
            // That a file is no link is an answer.
            result if result == -i64::from(libc::EINVAL) && syscall.starts_with("readlink") => 0,
            result @ -4095..0 => -result as i32,
            _ => 0,
        };
        if errno == 0 {
            paths.into_iter().for_each(|(path, usage)| self.succeeded(path, usage));
        } else if matches!(self.setting.tracing, Tracing::Failures) {
            let mut targets: Vec<Target> =
                paths.into_iter().map(|(path, usage)| Target::Path(path.real, usage)).collect();
            if targets.is_empty() {
                targets.push(address.map_or(Target::Nothing, Target::Address));
            }
            for target in targets {
                self.trace.record_failure(Failure { syscall, errno, target }, self.trace.calls_made);
            }
        }
        Ok(())
    }

    fn succeeded(&mut self, Resolved { real, links, passed }: Resolved, usage: Use) {
        if usage == Use::Read && self.setting.script.as_ref() == Some(&real) {
            self.trace.script_opened_at.get_or_insert(self.trace.calls_made);
        }
        if matches!(self.setting.tracing, Tracing::Failures) {
            return;
        }
        if self.trace.used.len() + self.trace.links.len() > Trace::MOST_PATHS {
            self.trace.is_truncated = true;
            return;
        }
        if self.runs_scratch(&real, usage) {
            self.trace.scratch_uses.insert(usage);
        }
        for (path, usage) in passed.into_iter().map(|folder| (folder, Use::Look)).chain([(real, usage)]) {
            if self.is_hosts(&path) {
                self.trace.used.insert((path, usage));
            }
        }
        for (link, through) in links {
            if self.is_hosts(&link) {
                self.trace.links.insert((link, through));
            }
        }
    }
}
