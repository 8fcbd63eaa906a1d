//! The one launcher: starts a sandbox for a job, supervises each step, and reports.

mod broker;
mod cgroup;
mod clues;
mod failure;
mod input;
mod notify;
mod output;
mod relay;
mod spawn;
mod supervise;
mod terminal;
pub(crate) mod warm;
mod watch;
mod workspace;

pub use workspace::Workspace;

use crate::error::{Context, Lack, Result};
use crate::host::Host;
use crate::host::lacks::{self, Lacks};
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
use spawn::Means;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use supervise::Supervisor;
use warm::{Template, Warm};
use watch::{Given, Handles};
use workspace::Session;

/// A policy prepared for this host. It can run any number of jobs, from any number of threads,
/// each in a fresh sandbox.
#[derive(Clone)]
pub struct Sandbox {
    plan: Plan,
    trust: Trust,
    warm: Option<Arc<Warm>>,
    /// For each other finding on whether the host lacks namespaces and a listener.
    others: Box<[OnceLock<Plan>; 4]>,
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
    /// The end of its stderr.
    pub(crate) last_words: String,
    pub(crate) trace: Trace,
}

#[derive(Clone, Copy)]
enum Way<'a> {
    Cold,
    Warm(&'a Template),
    InWorkspace(&'a Session<'a>),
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
        Ok(Self { plan, trust: Trust::load(&policy.egress)?, warm: None, others: Box::default() })
    }

    /// Runs a job to its end. A program that fails or meets a ceiling is an `Ok`: see the report.
    pub fn run(&self, job: &Job) -> Result<Outcome> {
        self.run_until(job, None)
    }

    fn plan_for(&self, lacks: Lacks) -> Result<&Plan> {
        let first = &self.plan;
        if lacks == first.host.lacks {
            return Ok(first);
        }
        let slot = &self.others[usize::from(lacks[0].is_some()) + 2 * usize::from(lacks[1].is_some())];
        if let Some(plan) = slot.get() {
            return Ok(plan);
        }
        let host = Host { lacks, ..first.host.clone() };
        let plan = Plan::new(&first.policy, host, first.lifted.clone(), first.tracing.clone())?;
        Ok(slot.get_or_init(|| plan))
    }

    /// Before the first run, the host may still turn out to need another.
    pub(crate) fn plan(&self) -> &Plan {
        self.plan_for(lacks::known()).unwrap_or(&self.plan)
    }

    /// Finds out what the host allows, by a run that does nothing.
    pub(crate) fn settled(self) -> Result<Self> {
        self.run(&Job::nothing()?).map(|_| self)
    }

    /// Starts programs as forks of this template, whose policy may differ only in its ceilings and its grants.
    pub(crate) fn forking_from(self, warm: Option<&Arc<Warm>>) -> Self {
        Self { warm: warm.cloned(), ..self }
    }

    /// Like [`Sandbox::run`], but ends the run early once `interrupt` is readable.
    pub(crate) fn run_until(&self, job: &Job, interrupt: Option<BorrowedFd>) -> Result<Outcome> {
        let mut stdin = Stdin::new(&job.input, job.is_disturbed).cannot("prepare the program's stdin")?;
        let (mut templates_left, mut has_failed_once, mut lacks) = (3, false, lacks::for_next_run());
        loop {
            // A policy can be fit for a host without namespaces alone.
            let plan = self.plan_for(lacks).or_else(|_| self.plan_for(lacks::known()))?;
            let template =
                self.warm.as_ref().map(|warm| warm.template_for(plan, job, interrupt)).transpose()?.flatten();
            let way = template.as_deref().map_or(Way::Cold, Way::Warm);
            let error = match self.launch(plan, job, &mut stdin, interrupt, way) {
                Ok(outcome) => {
                    plan.root.is_some().then(lacks::note_that_namespaces_work);
                    return Ok(outcome);
                }
                Err(error) => error,
            };
            match (error.lack, template) {
                (_, Some(template)) if error.blames_template && templates_left > 0 => {
                    template.retire();
                    templates_left -= 1;
                }
                // One failure may be a passing one.
                (Some(Lack::Namespaces), _) if !std::mem::replace(&mut has_failed_once, true) => {}
                (Some(Lack::Namespaces), _) if lacks::namespaces_have_worked() => {
                    return Err(error.passing(true));
                }
                (Some(lack), None) if plan.can_do_without(lack) => lacks::remember(lack, &error),
                _ => return Err(error),
            }
            lacks = lacks::known();
        }
    }

    fn launch(
        &self,
        plan: &Plan,
        job: &Job,
        stdin: &mut Stdin,
        interrupt: Option<BorrowedFd>,
        way: Way,
    ) -> Result<Outcome> {
        let mut invocation = plan.invocation(job)?;
        let (warm, session) = match way {
            Way::Cold => (None, None),
            Way::Warm(template) => (Some(template.errand(plan, &invocation.commands[0], job)?), None),
            Way::InWorkspace(session) => (None, Some(session)),
        };
        // A workspace has placed them.
        invocation.files.retain(|_| session.is_none());
        let proxy = plan.has_proxy.then(|| Proxy::start(plan, &self.trust)).transpose()?;
        let (output, [stdout, stderr]) =
            Output::new(job.streams_output, job.is_disturbed).cannot("create the output pipes")?;
        let cgroups = Cgroup::for_steps(plan, &invocation)?;
        let stdio = [stdin.program_end(), stdout.as_fd(), stderr.as_fd()];
        let members = cgroups.each_ref().map(|cgroup| cgroup.as_deref().map(Cgroup::members));
        let (is_warm, kept) = (warm.is_some(), session.map(Session::scratch));
        let handles = Handles::with_scratch(session.map(Session::folder).transpose()?.flatten());
        let sandbox = spawn::spawn(plan, &invocation, Means { stdio, cgroups: members, kept, warm })?;
        drop((stdout, stderr));

        let placed =
            invocation.files.iter().map(|(_, content)| content.map_or(0, <[u8]>::len) as u64).collect();
        let mut supervisor = Supervisor {
            plan,
            given: Given {
                init: sandbox.init.pid,
                cpu_ns: 0,
                faults: 0,
                placed,
                stdin: stdin.copy,
                shares_disk: session.is_some(),
            },
            sandbox,
            proxy: proxy.as_ref(),
            stdin,
            output,
            interrupt,
            pauses: session.map(|session| session.pauses),
            handles,
            cgroups: &cgroups,
            script: invocation.script,
            encoding_flaw: plan.encoding_flaw(job),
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
        session.inspect(|session| session.inherit(&mut supervisor.handles));
        drop((prompt_wakeups, supervisor.handles, supervisor.sandbox));

        let is_interrupted = || interrupt.is_some_and(crate::sys::fd::is_readable);
        let collected = supervisor.output.finish(is_interrupted).cannot("write the program's output");
        let output::Collected { captured: [stdout, stderr], stderr_ends_mid_line } =
            supervised.and(collected)?;

        let profile = ProfileId { name: plan.policy.name.clone(), sha256: plan.sha256().to_owned() };
        let (last, earlier) = steps.split_last().expect("every job has a step");
        Ok(Outcome {
            report: Report::new(earlier, last, Enforced { warm: is_warm, ..enforced(plan) }, profile),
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
        warm: false,
        fallback: plan.fallback().map(str::to_owned),
        limits: plan.policy.ceilings().map(|limit| by(limit.key(), is_counted(limit))).chain(share).collect(),
    }
}
