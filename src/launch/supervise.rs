//! The supervisor's loop for one step: orders to init, output, waiting calls and samples.

use super::broker::as_program;
use super::cgroup::Cgroup;
use super::clues::Remains;
use super::input::Stdin;
use super::notify::Notified;
use super::output::{Output, STDERR, STDOUT};
use super::spawn::Spawned;
use super::watch::{Given, Handles, Watch};
use super::workspace::Pauses;
use super::{Observed, failure};
use crate::child::message::{Message, Order};
use crate::error::{Context, Error, Result};
use crate::plan::Plan;
use crate::plan::invocation::Command;
use crate::policy::limits::Limit;
use crate::proxy::{Event, Proxy};
use crate::report::{Breach, Clue, Evidence, Stop, denials};
use crate::sys::{self, process::Ending};
use crate::text::quoted;
use crate::trace::{self, Tracer};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::Duration;

const MEASURE: &str = "measure the program, so it was stopped";
/// How long init may take to report that everything is gone.
const SWEEP_PATIENCE_NS: u64 = 30_000_000_000;

/// All that lasts from one step to the next.
pub(super) struct Supervisor<'a> {
    pub(super) plan: &'a Plan,
    pub(super) sandbox: Spawned,
    pub(super) proxy: Option<&'a Proxy>,
    pub(super) stdin: &'a mut Stdin,
    pub(super) cgroups: &'a [Option<Rc<Cgroup>>; 2],
    pub(super) output: Output,
    /// Readable once the caller wants the run ended.
    pub(super) interrupt: Option<BorrowedFd<'a>>,
    pub(super) pauses: Option<&'a Pauses>,
    pub(super) handles: Handles,
    pub(super) given: Given,
    pub(super) script: Option<&'a OsStr>,
    pub(super) encoding_flaw: Option<&'static str>,
    pub(super) is_disturbed: bool,
    pub(super) observed: Vec<Observed>,
}

struct Step<'a> {
    command: &'a Command<'a>,
    watch: Watch,
    notified: Notified<'a>,
    tracer: Option<Tracer>,
    samples: u64,
    ending: Option<Ending>,
    stop: Option<Stop>,
    over_in_proxy: Option<Breach>,
    /// When init was told to end everything.
    swept_at: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Control,
    InitExit,
    Listener,
    Proxy,
    Output(usize),
    Stdin,
    Interrupt,
    Pause,
}

impl<'a> Supervisor<'a> {
    pub(super) fn run_step(&mut self, command: &'a Command<'a>) -> Result<Evidence> {
        let cgroup = self.cgroups[usize::from(command.step.is_compile)].clone();
        let watch = Watch::new(self.plan, command.step, &self.handles, self.given.clone(), cgroup)
            .cannot("prepare to measure the program")?;
        if let Some(name) = watch.writable_set_id_file().filter(|_| self.plan.posture.contains()) {
            let name = quoted(&*name.to_string_lossy());
            return Err(Error::input(format!(
                "a writable grant holds the set-user-ID or set-group-ID file {name}, which the program could \
                 rewrite; clear the bit, or grant another folder"
            )));
        }
        let notified = Notified::new(self.plan, command, self.sandbox.scratch.clone());
        let mut step = Step {
            command,
            watch,
            notified,
            tracer: None,
            samples: 0,
            ending: None,
            stop: None,
            over_in_proxy: None,
            swept_at: None,
        };
        self.output.begin_step(command.step.limits[Limit::Output]);
        self.order(Order::Proceed);

        let result = self.supervise(&mut step);
        if result.is_err() {
            step.watch.kill();
        }
        result
    }

    /// If init is gone, the loop finds that out, together with any last word of why.
    fn order(&self, order: Order) {
        let _ = order.send(self.sandbox.control.as_fd());
    }

    fn supervise(&mut self, step: &mut Step) -> Result<Evidence> {
        loop {
            for (source, events) in self.wait(step).cannot("wait for the program")? {
                if let Some(evidence) = self.attend(step, source, events)? {
                    return Ok(evidence);
                }
            }
            match step.swept_at {
                None if sys::now() >= step.watch.next_sample() => {
                    let breach = match self.sample(step)? {
                        None if step.watch.calls_for_hold() => self.measure_held(step)?,
                        breach => breach,
                    };
                    let stop = match breach {
                        Some(breach) => Some(Stop::Breach(breach)),
                        None => step
                            .notified
                            .retry(&mut step.watch, &self.handles)
                            .cannot("answer the program's syscall")?,
                    };
                    step.samples += 1;
                    if self.is_disturbed && step.samples.is_power_of_two() {
                        step.watch.disturb();
                    }
                    self.stop(step, stop)?;
                }
                Some(at) if sys::now() > at + SWEEP_PATIENCE_NS => {
                    return Err(Error::host("the sandbox's processes did not end when killed"));
                }
                _ => {}
            }
        }
    }

    fn wait(&self, step: &Step) -> nix::Result<Vec<(Source, PollFlags)>> {
        let readable = |descriptor| Some(PollFd::new(descriptor, PollFlags::POLLIN));
        let is_running = step.swept_at.is_none();
        let feeds_stdin = is_running && !step.command.step.is_compile;
        let candidates = [
            (Source::Control, readable(self.sandbox.control.as_fd())),
            (Source::InitExit, readable(self.sandbox.init.pidfd.as_fd())),
            (
                Source::Listener,
                self.handles.listener.as_ref().filter(|_| is_running).and_then(|fd| readable(fd.as_fd())),
            ),
            (Source::Proxy, self.proxy.and_then(|proxy| readable(proxy.events()))),
            (Source::Output(STDOUT), self.output.interest(STDOUT)),
            (Source::Output(STDERR), self.output.interest(STDERR)),
            (Source::Stdin, self.stdin.interest().filter(|_| feeds_stdin)),
            (Source::Interrupt, self.interrupt.filter(|_| is_running).and_then(readable)),
            (Source::Pause, self.pauses.filter(|_| is_running).and_then(|pauses| readable(pauses.wanted()))),
        ];
        let (sources, mut watched): (Vec<_>, Vec<_>) =
            candidates.into_iter().filter_map(|(source, interest)| Some((source, interest?))).unzip();
        let longest = Duration::from_millis(if self.output.is_backed_up() { 1 } else { 1000 });
        let timeout = Duration::from_nanos(step.watch.next_sample().saturating_sub(sys::now())).min(longest);
        match ppoll(&mut watched, Some(timeout.into()), None) {
            Err(Errno::EINTR) => return Ok(Vec::new()),
            result => result?,
        };
        let events = watched.iter().map(|fd| fd.revents().unwrap_or(PollFlags::POLLERR));
        Ok(sources.into_iter().zip(events).filter(|(_, events)| !events.is_empty()).collect())
    }

    fn attend(&mut self, step: &mut Step, source: Source, events: PollFlags) -> Result<Option<Evidence>> {
        match source {
            Source::Control | Source::InitExit => {
                return self.read_messages(step, source == Source::InitExit);
            }
            Source::Listener if step.swept_at.is_some() => {}
            // It hangs up when the last process under the filter has gone.
            Source::Listener if !events.contains(PollFlags::POLLIN) => self.handles.listener = None,
            Source::Listener => {
                if let Some(listener) = &self.handles.listener {
                    let stop = step.notified.serve(listener.as_fd(), &mut step.watch, &self.handles);
                    self.stop(step, stop.cannot("answer the program's syscall")?)?;
                }
            }
            Source::Proxy => {
                let breach = self.hear_proxy(step)?;
                self.stop(step, breach.map(Stop::Breach))?;
            }
            Source::Output(stream) => {
                self.output.read(stream).cannot("read the program's output")?;
                if stream == STDERR {
                    step.watch.hurry();
                }
                let breach = step.watch.over(Limit::Output, self.output.written);
                self.stop(step, breach.map(Stop::Breach))?;
            }
            Source::Stdin => self.stdin.advance().cannot("read stdin")?,
            Source::Interrupt => self.stop(step, Some(Stop::Interrupted))?,
            Source::Pause => self.pause(step)?,
        }
        Ok(None)
    }

    fn read_messages(&mut self, step: &mut Step, init_has_exited: bool) -> Result<Option<Evidence>> {
        loop {
            let (message, attached) = match Message::receive(self.sandbox.control.as_fd()) {
                Err(Errno::EAGAIN) if !init_has_exited => return Ok(None),
                Err(Errno::EAGAIN | Errno::EPIPE) => {
                    return Err(Error::host("the sandbox's init process was killed"));
                }
                received => received.cannot("hear from the sandbox")?,
            };
            match message {
                Message::Failed(failure) => return Err(failure::of_setup(failure, self.plan, step.command)),
                Message::ProxyDoor => {
                    self.proxy.zip(attached).map(|(proxy, door)| proxy.serve(door.as_fd())).transpose()?;
                }
                Message::Unexeced => step.watch.has_execed = true,
                Message::AwaitingTracer => self.attach_tracer(step)?,
                Message::Here(handle) => self.handles.set(handle, attached),
                Message::Started { at, scratch_bytes, scratch_files } => as_program(self.plan, || {
                    step.watch.start(at, (scratch_bytes, scratch_files), &self.handles)
                })
                .cannot(MEASURE)?,
                Message::Reaped(writes) => step.watch.ledger().hear_init(writes),
                Message::Exited { at, ending, is_tidy } => {
                    step.ending = Some(ending);
                    step.watch.end(at);
                    if is_tidy {
                        step.swept_at.get_or_insert(at);
                    } else if step.swept_at.is_none() {
                        step.stop = self.sample(step)?.map(Stop::Breach);
                        self.sweep(step)?;
                    }
                }
                Message::Swept { cpu_us, faults, largest_resident } => {
                    return self.conclude(step, cpu_us * 1000, faults, largest_resident).map(Some);
                }
            }
        }
    }

    fn pause(&self, step: &mut Step) -> Result<()> {
        match self.pauses.filter(|_| step.swept_at.is_none()) {
            Some(pauses) if step.watch.has_begun().cannot(MEASURE)? => {
                self.order(Order::Pause);
                step.watch.pause(|frozen| pauses.wait_out(frozen));
                self.order(Order::Resume);
            }
            _ => std::thread::sleep(Duration::from_micros(100)),
        }
        Ok(())
    }

    /// Takes what the proxy has to tell, but never so much that a flood of refusals would keep the watch waiting.
    fn hear_proxy(&self, step: &mut Step) -> Result<Option<Breach>> {
        const MOST_AT_ONCE: usize = 512;
        for _ in 0..MOST_AT_ONCE {
            match self.proxy.map(Proxy::next_event).transpose()?.flatten() {
                Some(Event::Refused(denial)) => step.notified.record(denial, &step.watch).cannot(MEASURE)?,
                Some(Event::Over(limit, observed)) => {
                    step.over_in_proxy = step.over_in_proxy.take().or(step.watch.over(limit, observed))
                }
                _ => break,
            }
        }
        Ok(step.over_in_proxy.clone())
    }

    fn sample(&self, step: &mut Step) -> Result<Option<Breach>> {
        as_program(self.plan, || step.watch.sample(&self.handles)).cannot(MEASURE)
    }

    fn measure_held(&self, step: &mut Step) -> Result<Option<Breach>> {
        self.order(Order::Pause);
        let breach = as_program(self.plan, || step.watch.measure_held(&self.handles));
        self.order(Order::Resume);
        breach.cannot(MEASURE)
    }

    fn attach_tracer(&self, step: &mut Step) -> Result<()> {
        let (Some(tracing), Some(gate)) = (&self.plan.tracing, &self.sandbox.gate) else {
            return Err(Error::host("the sandbox asked for a tracer that it was not to have"));
        };
        let scratch = self.sandbox.scratch.clone();
        let script = self.script.map(|name| scratch.join(name));
        let plan = self.plan;
        let setting = trace::Setting {
            tracing: tracing.clone(),
            view: plan.view.clone(),
            scratch,
            script,
            user: plan.program_user(),
        };
        step.notified.recorder = plan
            .confinement
            .as_ref()
            .map(|_| trace::Recorder::on_host(setting.clone()))
            .transpose()
            .cannot("open /")?;
        let tracer = Tracer::attach(step.watch.payload().cannot("find the program")?, setting);
        step.tracer = Some(tracer.map_err(failure::of_tracer)?);
        nix::unistd::write(gate, b".").map(drop).cannot("start the traced program")
    }

    fn observe(&mut self, step: &mut Step) -> Result<()> {
        let heard = std::mem::take(&mut step.notified.heard);
        let mut trace = step
            .tracer
            .take()
            .map(Tracer::finish)
            .transpose()
            .cannot("trace the program")?
            .unwrap_or_default();
        trace.absorb(heard);
        step.notified.recorder.take().into_iter().for_each(|recorder| trace.absorb(recorder.trace));
        let mut peaks = step.watch.peaks;
        peaks.raise(Limit::Output, self.output.written);
        self.observed.push(Observed {
            is_compile: step.command.step.is_compile,
            scratch: self.sandbox.scratch.clone(),
            peaks,
            last_words: self.output.last_words(),
            trace,
        });
        Ok(())
    }

    fn stop(&mut self, step: &mut Step, reason: Option<Stop>) -> Result<()> {
        if reason.is_none() || step.swept_at.is_some() {
            return Ok(());
        }
        step.stop = reason;
        self.sweep(step)
    }

    fn sweep(&mut self, step: &mut Step) -> Result<()> {
        step.watch.kill();
        step.watch.end(sys::now());
        // The count lives in the network namespace, which goes with init.
        step.notified.count_unroutable(&step.watch).cannot(MEASURE)?;
        step.swept_at = Some(sys::now());
        self.order(Order::Sweep);
        Ok(())
    }

    fn conclude(
        &mut self,
        step: &mut Step,
        reaped_ns: u64,
        faults: u64,
        largest_resident: u64,
    ) -> Result<Evidence> {
        self.handles.listener = None;
        self.output.drain().cannot("read the program's output")?;
        let (usage, breach) =
            step.watch.settle(&self.handles, reaped_ns, faults, largest_resident).cannot(MEASURE)?;
        let placed = std::mem::take(&mut self.given.placed);
        (self.given.cpu_ns, self.given.faults) = (reaped_ns, faults);
        self.observe(step)?;

        let ending = step.ending.unwrap_or(Ending::Signalled(libc::SIGKILL));
        let planned = step.command.step;
        // The kernel's word that a write went past the backstop, unless the program may have said it.
        let hit_file_backstop = ending == Ending::Signalled(libc::SIGXFSZ)
            && planned.filter.is_some()
            && self.plan.has_listener
            && !step.notified.sent_own_size_signal;
        let unseen_file = step
            .watch
            .over(Limit::FileSize, planned.limits[Limit::FileSize] + 1)
            .filter(|_| hit_file_backstop);
        // A program that closes its descriptors from the lowest up has few left when it comes to that one.
        let unseen_descriptors = step
            .watch
            .over(Limit::OpenFiles, planned.limits[Limit::OpenFiles] + 1)
            .filter(|_| step.notified.held_last_descriptor && matches!(ending, Ending::Exited(1..)));
        let breach = breach
            .or(self.hear_proxy(step)?)
            .or(step.watch.over(Limit::Output, self.output.written))
            .or(unseen_file.or(unseen_descriptors).map(|breach| Breach { certain: false, ..breach }));
        let mut denials = std::mem::take(&mut step.notified.denials);
        // With no listener, the kernel does the killing, and does not say for what.
        let is_unheard_kill =
            ending == Ending::Signalled(libc::SIGSYS) && planned.filter.is_some() && !self.plan.has_listener;
        if is_unheard_kill {
            denials.record(denials::unnamed_kill());
        }
        let stop = step.stop.take().or(breach.map(Stop::Breach));
        let mut evidence =
            Evidence { is_compile: planned.is_compile, ending, stop, denials, usage, clue: None };
        if evidence.stop.is_none() && !evidence.succeeded() {
            let remains = Remains {
                plan: self.plan,
                last_words: &self.output.last_words(),
                scratch: self.handles.scratch.as_ref().map(AsFd::as_fd),
                removed: &step.notified.removed_programs,
                placed: &placed,
                denials: &evidence.denials,
            };
            evidence.clue = self.encoding_flaw.map(Clue::Encoding).or_else(|| remains.clue());
        }
        Ok(evidence)
    }
}
