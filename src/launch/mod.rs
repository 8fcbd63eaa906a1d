//! The one launcher: starts a sandbox for a job, supervises each step, and reports.

mod broker;
mod cgroup;
mod failure;
mod input;
mod notify;
mod output;
mod relay;
mod spawn;
mod supervise;
mod terminal;
mod watch;

use crate::error::{Context, Error, Result};
use crate::host::{self, Host};
use crate::job::Job;
use crate::plan::layers::Lifted;
use crate::plan::{Plan, Tracing};
use crate::policy::Policy;
use crate::policy::limits::{Limit, Limits};
use crate::proxy::{Proxy, Trust};
use crate::report::{Enforced, Evidence, ProfileId, Report};
use crate::sys::process::ShortSlices;
use crate::trace::Trace;
use cgroup::Cgroup;
use input::Stdin;
use output::Output;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use supervise::Supervisor;
use watch::{Given, Handles};

/// A policy prepared for this host. It can run any number of jobs, from any number of threads,
/// each in a fresh sandbox.
#[derive(Clone)]
pub struct Sandbox {
    plan: Plan,
    trust: Trust,
    /// For a host that has since turned out to lack namespaces, a listener, or both.
    fallbacks: Box<[OnceLock<Result<Plan>>; 3]>,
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
    pub(crate) scratch: std::path::PathBuf,
    pub(crate) peaks: Limits,
    pub(crate) trace: Trace,
}

impl Sandbox {
    /// Checks `policy` against this host and compiles it. Nothing runs yet.
    pub fn new(policy: &Policy) -> Result<Self> {
        Self::without(policy, Lifted::default())
    }

    pub(crate) fn without(policy: &Policy, lifted: Lifted) -> Result<Self> {
        Self::planned(policy, lifted, None)
    }

    pub(crate) fn traced(policy: &Policy, tracing: Tracing) -> Result<Self> {
        Self::planned(policy, Lifted::default(), Some(tracing))
    }

    fn planned(policy: &Policy, lifted: Lifted, tracing: Option<Tracing>) -> Result<Self> {
        let plan = Plan::new(policy, Host::detect()?, lifted, tracing)?;
        plan.require_secrets()?;
        Ok(Self { plan, trust: Trust::load(&policy.egress)?, fallbacks: Box::default() })
    }

    /// Runs a job to its end. A program that fails or meets a ceiling is an `Ok`: see the report.
    pub fn run(&self, job: &Job) -> Result<Outcome> {
        self.run_until(job, None)
    }

    /// The plan for all that is known of the host by now.
    fn current(&self) -> Result<&Plan> {
        let (lacks, first) = (host::known_lacks(), &self.plan);
        if lacks == first.host.lacks {
            return Ok(first);
        }
        let slot = usize::from(lacks[0].is_some()) + 2 * usize::from(lacks[1].is_some()) - 1;
        let replan = || {
            Plan::new(
                &first.policy,
                Host { lacks, ..first.host.clone() },
                first.lifted.clone(),
                first.tracing.clone(),
            )
        };
        self.fallbacks[slot].get_or_init(replan).as_ref().map_err(Error::clone)
    }

    /// Before the first run, the host may still turn out to need another.
    pub(crate) fn plan(&self) -> &Plan {
        self.current().unwrap_or(&self.plan)
    }

    /// Finds out what the host allows, by a run that does nothing.
    pub(crate) fn settled(self) -> Result<Self> {
        let probe = crate::probe::Probe::new(Vec::new()).cannot("create a probe's record")?;
        self.run(&Job::new(crate::job::Program::Probe(probe))).map(|_| self)
    }

    /// Like [`Sandbox::run`], but ends the run early once `interrupt` is readable.
    pub(crate) fn run_until(&self, job: &Job, interrupt: Option<BorrowedFd>) -> Result<Outcome> {
        let mut stdin = Stdin::new(&job.input, job.is_disturbed).cannot("prepare the program's stdin")?;
        loop {
            let plan = self.current()?;
            match self.launch(plan, job, &mut stdin, interrupt) {
                Err(error) => match error.lack.filter(|lack| plan.can_do_without(*lack)) {
                    Some(lack) => host::remember(lack, &error),
                    None => return Err(error),
                },
                outcome => return outcome,
            }
        }
    }

    fn launch(
        &self,
        plan: &Plan,
        job: &Job,
        stdin: &mut Stdin,
        interrupt: Option<BorrowedFd>,
    ) -> Result<Outcome> {
        let invocation = plan.invocation(job)?;
        let proxy = plan.has_proxy.then(|| Proxy::start(plan, &self.trust)).transpose()?;
        let (output, [stdout, stderr]) =
            Output::new(job.streams_output, job.is_disturbed).cannot("create the output pipes")?;
        let cgroups = Cgroup::for_steps(plan, &invocation)?;
        let stdio = [stdin.program_end(), stdout.as_fd(), stderr.as_fd()];
        let members = cgroups.each_ref().map(|cgroup| cgroup.as_deref().map(Cgroup::members));
        let sandbox = spawn::spawn(plan, &invocation, stdio, members)?;
        drop((stdout, stderr));

        let placed =
            invocation.files.iter().map(|(_, content)| content.map_or(0, <[u8]>::len) as u64).collect();
        let mut supervisor = Supervisor {
            plan,
            given: Given { init: sandbox.init.pid, cpu_ns: 0, placed, stdin: stdin.copy },
            sandbox,
            proxy: proxy.as_ref(),
            stdin,
            output,
            interrupt,
            handles: Handles::default(),
            cgroups: &cgroups,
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

        let is_interrupted = || interrupt.is_some_and(crate::sys::fd::is_readable);
        let collected = supervisor.output.finish(is_interrupted).cannot("write the program's output");
        let output::Collected { captured: [stdout, stderr], stderr_ends_mid_line } =
            supervised.and(collected)?;

        let profile = ProfileId { name: plan.policy.name.clone(), sha256: plan.sha256().to_owned() };
        let (last, earlier) = steps.split_last().expect("every job has a step");
        Ok(Outcome {
            report: Report::new(earlier, last, enforced(plan), profile),
            stdout,
            stderr,
            stderr_ends_mid_line,
            observed: supervisor.observed,
        })
    }
}

pub(crate) fn enforced(plan: &Plan) -> Enforced {
    let by = |key: &str, is_cgroups: bool| {
        (key.to_owned(), if is_cgroups { "cgroup" } else { "supervisor" }.to_owned())
    };
    let is_counted =
        |limit| plan.cgroup.is_some() && matches!(limit, Limit::Memory | Limit::Processes | Limit::CpuTime);
    let share = plan
        .policy
        .milli_cpus
        .and(plan.cgroup.as_ref())
        .filter(|parent| parent.has_cpu)
        .map(|_| by("cpus", true));
    Enforced {
        posture: plan.posture,
        landlock_abi: plan.landlock_abi,
        weaker: plan.weaker.clone(),
        fallback: plan.fallback().map(str::to_owned),
        limits: plan.policy.ceilings().map(|limit| by(limit.key(), is_counted(limit))).chain(share).collect(),
    }
}
