//! A *site* is a sandbox for one job, with its output pipes and its cgroups. Nothing here waits for init's
//! answers, which the supervisor reads.

use crate::cgroup::Cgroup;
use crate::failure;
use crate::inits::Inits;
use crate::input::{Stdin, shared_pipe};
use crate::output::Output;
use crate::pauses::Pauses;
use crate::provide::{Leftovers, scratch_path};
use crate::requests::{REACH_INIT, build, exec};
use crate::warm::Template;
use qharden_core::protocol::{Event, ProcessId, Request};
use qharden_core::session::Session;
use qharden_core::spec::{ProcessSpec, Program, Restriction};
use qharden_policy::error::{Context, Result};
use qharden_policy::job::Job;
use qharden_policy::plan::invocation::{Command, Invocation};
use qharden_policy::plan::sandbox::Scratch;
use qharden_policy::plan::{Plan, c_string};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Where a job's first process, or its scratch folder, comes from.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    Cold,
    Warm(&'a Arc<Template>),
    /// The same, for a job that is yet to come.
    WarmAhead(&'a Arc<Template>),
    Workspace(&'a Turn<'a>),
}

/// One command's use of its workspace.
pub(crate) struct Turn<'a> {
    pub(crate) path: &'a Path,
    pub(crate) folder: OwnedFd,
    /// With a private root, a mount of the folder for this command's sandbox.
    pub(crate) mount: Option<BorrowedFd<'a>>,
    pub(crate) pauses: &'a Pauses,
}

/// Dropping it ends the sandbox, and then removes what that had on the host.
pub(crate) struct Site {
    pub(crate) session: Session,
    /// What init has said while the site was kept ready.
    pub(crate) heard: VecDeque<(Event, Vec<OwnedFd>)>,
    /// As the program sees it.
    pub(crate) scratch: PathBuf,
    /// The program's, and the compiler's.
    pub(crate) cgroups: [Option<Arc<Cgroup>>; 2],
    pub(crate) output: Output,
    /// The program's ends of that.
    ends: [OwnedFd; 2],
    /// A warm fork that is held, and the template that the sandbox lies below.
    pub(crate) fork: Option<(ProcessId, Arc<Template>)>,
    _leftovers: Option<Leftovers>,
}

impl Site {
    pub(crate) fn new(
        inits: &Inits,
        plan: &Plan,
        invocation: &Invocation,
        job: &Job,
        stdin: &Stdin,
        origin: Origin,
    ) -> Result<Self> {
        let (mut namespaces, mut within, mut attached) = (plan.namespace_spec(), Vec::new(), Vec::new());
        if let Origin::Warm(template) | Origin::WarmAhead(template) = origin {
            // A fork can enter only namespaces that belong to the template's own user namespace.
            (namespaces.flags, within) = (namespaces.flags & !libc::CLONE_NEWUSER, template.namespaces());
        }
        let is_warm = !within.is_empty();
        let mut session = inits
            .session(&namespaces, &within)
            .map_err(|failure| failure::of_start(failure, plan, None, is_warm))?;
        let (scratch, kind) = match origin {
            Origin::Workspace(turn) => {
                attached.extend(
                    turn.mount
                        .map(|mount| mount.try_clone_to_owned())
                        .transpose()
                        .cannot("open the workspace")?,
                );
                (turn.path.to_owned(), Scratch::Kept(0))
            }
            _ => (scratch_path(plan)?, Scratch::Own),
        };
        let is_own_on_host = plan.root.is_none() && matches!(kind, Scratch::Own);
        let _leftovers = is_own_on_host
            .then(|| c_string(&scratch).map(|path| Leftovers(path, plan.outer_user)))
            .transpose()?;
        build(&mut session, inits, plan, &scratch, kind, attached)?;

        let (output, ends) =
            Output::new(job.streams_output, job.is_disturbed).cannot("create the output pipes")?;
        let cgroups = Cgroup::for_steps(plan, invocation)?;
        let mut site =
            Self { session, heard: VecDeque::new(), scratch, cgroups, output, ends, fork: None, _leftovers };
        if let Origin::Warm(template) | Origin::WarmAhead(template) = origin {
            let fork = site.spawn(plan, &invocation.commands[0], job, stdin, origin)?;
            site.fork = Some((fork, Arc::clone(template)));
        }
        Ok(site)
    }

    /// Has a step's process started. Under a tracer it is then held.
    pub(crate) fn start(&mut self, plan: &Plan, command: &Command, job: &Job, stdin: &Stdin) -> Result<()> {
        match &self.fork {
            Some((fork, _)) => self.session.request(&Request::Release(*fork), &[]).cannot(REACH_INIT),
            None => self.spawn(plan, command, job, stdin, Origin::Cold).map(drop),
        }
    }

    fn spawn(
        &mut self,
        plan: &Plan,
        command: &Command,
        job: &Job,
        stdin: &Stdin,
        origin: Origin,
    ) -> Result<ProcessId> {
        let template = if let Origin::Warm(template) | Origin::WarmAhead(template) = origin {
            Some(template)
        } else {
            None
        };
        let (step, [stdout, stderr]) = (command.step, self.ends.each_ref().map(AsFd::as_fd));
        // A compiler must not use up the program's input, nor be taken for it on stdout.
        let nothing = (step.is_compile && command.probe.is_none())
            .then(shared_pipe)
            .transpose()
            .cannot("create a pipe")?
            .map(|(read, _)| read);
        let mut attached = match &nothing {
            Some(nothing) => vec![nothing.as_fd(), stderr, stderr],
            None => vec![stdin.program_end(), stdout, stderr],
        };
        let mut attach = |descriptor| {
            attached.push(descriptor);
            attached.len() - 1
        };
        let cgroup =
            self.cgroups[usize::from(step.is_compile)].as_deref().map(|cgroup| attach(cgroup.members()));
        let probe = command.probe.map(|probe| {
            (probe, attach(probe.record.as_fd()), probe.given.as_ref().map(|given| attach(given.as_fd())))
        });
        let program = match (template.map(|template| attach(template.channel())), probe) {
            (None, None) => exec(plan, command, &self.scratch)?,
            (None, Some((probe, record, given))) => Program::Probe {
                ops: probe.ops.clone(),
                record,
                given,
                environment: plan.environment(&self.scratch)?,
            },
            // sitecustomize.py reads these notes.
            (Some(_), None) => {
                let args = job.args.iter().flat_map(|arg| arg.as_bytes().iter().copied().chain([0]));
                Program::Adopted { note: [b's'].into_iter().chain(args).collect() }
            }
            (Some(_), Some((probe, record, given))) => {
                probe.spell_out(plan.key.0).cannot("write down the probe")?;
                Program::Adopted { note: vec![b'p', record as u8, given.unwrap_or(0) as u8] }
            }
        };
        let mut restrictions = plan.restrictions(command, template.is_some(), cgroup)?;
        if let Origin::WarmAhead(template) = origin
            && plan.allows("prctl", libc::PR_SET_NAME)
        {
            // While it waits, `ps` does not show it as a Python that has been left behind.
            restrictions.insert(restrictions.len() - 1, Restriction::Name(c"sandbox-ready".into()));
            restrictions.push(Restriction::Name(template.name.clone()));
        }
        let spec = ProcessSpec {
            restrictions,
            program,
            // No exec would wipe it from a warm program's memory.
            key: if template.is_some() && probe.is_none() { [0; 2] } else { plan.key.0 },
            deadline_ms: Some(step.backstops.deadline_ms),
            lingers: true,
        };
        self.session.spawn(spec, &attached).cannot(REACH_INIT)
    }
}
