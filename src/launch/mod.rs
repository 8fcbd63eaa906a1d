//! The one launcher: starts a sandbox for a job, supervises each step, and reports.

mod failure;
mod input;
mod notify;
mod output;
mod relay;
mod spawn;
mod supervise;
mod terminal;
mod watch;

use crate::error::{Context, Result};
use crate::host::Host;
use crate::job::Job;
use crate::plan::layers::Lifted;
use crate::plan::{Plan, Tracing};
use crate::policy::Policy;
use crate::policy::limits::Limits;
use crate::report::{Enforced, Evidence, ProfileId, Report};
use crate::sys::process::ShortSlices;
use crate::trace::Trace;
use input::Stdin;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use output::Output;
use std::os::fd::{AsFd, BorrowedFd};
use supervise::Supervisor;
use watch::{Given, Handles};

/// A policy prepared for this host. It can run any number of jobs, from any number of threads,
/// each in a fresh sandbox.
#[derive(Clone)]
pub struct Sandbox {
    plan: Plan,
}

impl std::fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sandbox").field("profile", &self.plan.policy.name()).finish_non_exhaustive()
    }
}

/// What a job did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// Why it ended, and what it used.
    pub report: Report,
    /// What it wrote to stdout, up to the `output` ceiling. Empty if that was relayed.
    pub stdout: Vec<u8>,
    /// The same for stderr, where a compiler's messages go too.
    pub stderr: Vec<u8>,
    pub(crate) stderr_ends_mid_line: bool,
    pub(crate) observed: Vec<Observed>,
}

impl Outcome {
    /// Why it ended, with the program's last words where the report has nothing to add.
    pub(crate) fn describe(&self) -> String {
        let stderr = String::from_utf8_lossy(&self.stderr);
        let last_line = stderr.lines().rfind(|line| !line.trim().is_empty());
        let last_words =
            last_line.map(|line| format!(", saying {}", crate::text::quoted(line))).unwrap_or_default();
        let exited = || format!("it exited with {}{last_words}", self.report.exit_code.unwrap_or_default());
        self.report.message.clone().unwrap_or_else(exited)
    }
}

/// What was seen of one step beyond its report. Without a tracer, `trace` has only what the supervisor answered.
#[derive(Clone, Debug)]
pub(crate) struct Observed {
    pub(crate) is_compile: bool,
    pub(crate) peaks: Limits,
    pub(crate) trace: Trace,
}

impl Sandbox {
    /// Checks `policy` against this host and compiles it. Nothing runs yet.
    pub fn new(policy: &Policy) -> Result<Self> {
        Self::without(policy, Lifted::default())
    }

    pub(crate) fn without(policy: &Policy, lifted: Lifted) -> Result<Self> {
        Ok(Self { plan: Plan::new(policy, Host::detect()?, lifted, None)? })
    }

    pub(crate) fn traced(policy: &Policy, tracing: Tracing) -> Result<Self> {
        Ok(Self { plan: Plan::new(policy, Host::detect()?, Lifted::default(), Some(tracing))? })
    }

    /// Runs a job to its end. A program that fails or meets a ceiling is an `Ok`: see the report.
    pub fn run(&self, job: &Job) -> Result<Outcome> {
        self.run_until(job, None)
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Like [`Sandbox::run`], but ends the run early once `interrupt` is readable.
    pub(crate) fn run_until(&self, job: &Job, interrupt: Option<BorrowedFd>) -> Result<Outcome> {
        let plan = &self.plan;
        let invocation = plan.invocation(job)?;
        let stdin = Stdin::new(&job.input, job.is_disturbed).cannot("prepare the program's stdin")?;
        let (output, [stdout, stderr]) =
            Output::new(job.streams_output, job.is_disturbed).cannot("create the output pipes")?;
        let sandbox = spawn::spawn(plan, &invocation, [stdin.program_end(), stdout.as_fd(), stderr.as_fd()])?;
        drop((stdout, stderr));

        let placed =
            invocation.files.iter().map(|(_, content)| content.map_or(0, <[u8]>::len) as u64).collect();
        let mut supervisor = Supervisor {
            plan,
            given: Given { init: sandbox.init.pid, cpu_ns: 0, placed, stdin: stdin.copy },
            sandbox,
            stdin,
            output,
            interrupt,
            handles: Handles::default(),
            largest_resident: 0,
            script: invocation.script,
            is_disturbed: job.is_disturbed,
            observed: Vec::new(),
        };
        let mut steps: Vec<Evidence> = Vec::new();
        let prompt_wakeups = ShortSlices::request();
        let supervised = invocation.commands.iter().try_for_each(|command| -> Result<()> {
            if steps.iter().all(Evidence::succeeded) {
                steps.push(supervisor.run_step(command)?);
            }
            Ok(())
        });
        drop((prompt_wakeups, supervisor.handles, supervisor.sandbox));

        let is_interrupted = || {
            let is_readable =
                |fd| poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
            interrupt.is_some_and(is_readable)
        };
        let collected = supervisor.output.finish(is_interrupted).cannot("write the program's output");
        let output::Collected { captured: [stdout, stderr], stderr_ends_mid_line } =
            supervised.and(collected)?;

        let enforced = Enforced {
            posture: plan.policy.posture,
            landlock_abi: plan.landlock_abi,
            weaker: plan.weaker.clone(),
        };
        let profile = ProfileId { name: plan.policy.name.clone(), sha256: plan.sha256().to_owned() };
        let (last, earlier) = steps.split_last().expect("every job has a step");
        Ok(Outcome {
            report: Report::new(earlier, last, enforced, profile),
            stdout,
            stderr,
            stderr_ends_mid_line,
            observed: supervisor.observed,
        })
    }
}
