//! The plan for a template: the interpreter that warm programs are forked from.
//!
//! A fork inherits the template's restrictions for good, so those must take nothing from it. The template therefore
//! has no Landlock domain and no ceilings, and a filter whose refusals yield to the fork's own.

use super::layers::{Layer, Lifted};
use super::{Plan, paths};
use crate::error::{Error, Result};
use crate::seccomp::Filter;
use crate::syscalls::Rule;
use crate::tables::Arch;
use crate::text::quoted;
use crate::{Access, Grant, Posture};
use nix::sys::resource::Resource::*;
use seccompiler::sock_filter;
use std::sync::Arc;

/// Where in its scratch folder the template finds the module that takes it over.
pub const HOOK_FOLDER: &str = ".qharden";

/// What the module that takes Python over needs, and a fork's recipe. A learned profile allows few of them.
const CALLS: &str = "capset chdir clone close close_range dup2 dup3 exit_group fcntl fstat fstatfs futex getdents64 getpid \
    getppid getrandom getsockname getsockopt gettid ioctl keyctl landlock_restrict_self lseek lstat madvise mmap mprotect \
    mremap munmap newfstatat openat prctl pread64 prlimit64 read readlink readlinkat recvmsg rt_sigaction rt_sigprocmask \
    sched_yield seccomp sendto set_robust_list setns setpgid setsid stat statfs statx unshare wait4 write";

impl Plan {
    /// Why this plan's programs cannot start warm on this host.
    pub fn why_not_warm(&self) -> Option<String> {
        let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        match self.posture {
            Posture::Hardened if !self.has_listener => Some("this is inside another sandbox".to_owned()),
            Posture::Hardened => (scope.trim() == "3").then(|| "kernel.yama.ptrace_scope is 3".to_owned()),
            other => Some(format!("the posture is `{}`", other.name())),
        }
    }

    pub fn for_template(&self, is_filtered: bool) -> Result<Plan> {
        // What tasks can write is neither to be seen by the template, nor to decide what the next one imports.
        let mut policy = self.policy.clone();
        let holds_writable = |grant: &Grant| {
            let mut routes = paths::expand(grant).into_iter().filter_map(|path| paths::follow(&path).ok());
            routes.any(|route| self.view.writable().any(|folder| folder.starts_with(&route.real)))
        };
        policy.grants.retain(|grant, _| grant.access != Access::Write && !holds_writable(grant));
        // It loads ctypes, which the profile may only let be read. A fork gets the task's own mounts.
        let runnable = |(grant, origin)| (Grant { access: Access::Execute, ..grant }, origin);
        policy.grants = std::mem::take(&mut policy.grants).into_iter().map(runnable).collect();
        (policy.egress, policy.posture) = (Default::default(), Some(Posture::Hardened));
        let rules = &mut Arc::make_mut(&mut policy.syscalls).rules;
        rules.extend(CALLS.split_whitespace().map(|call| (call, vec![Rule::default()])));

        let lifted = Lifted { layers: [Layer::Landlock, Layer::Seccomp].into(), exposed: Vec::new() };
        let mut plan = Plan::new(&policy, self.host.clone(), lifted, None)?;
        if let Some(folder) = self.view.writable().find(|folder| plan.view.covering(folder).is_some()) {
            return Err(Error::input(format!(
                "a warm start cannot keep {} from its interpreter; grant another folder",
                quoted(folder)
            )));
        }
        let filter = Filter {
            arch: Arch::NATIVE,
            policy: &policy.syscalls,
            guards: &[],
            key: Some(plan.key),
            has_listener: true,
            traced: None,
        };
        plan.run.filter = is_filtered.then(|| filter.compile_guarding(true)).transpose()?.map(yielding);
        for limit in &mut plan.run.backstops.rlimits {
            if matches!(limit.resource, RLIMIT_CPU | RLIMIT_NPROC | RLIMIT_FSIZE | RLIMIT_SIGPENDING) {
                [limit.soft, limit.hard] = [self.host.hard_limit(limit.resource); 2];
            }
        }
        plan.run.backstops.open_files = self.host.hard_limit(RLIMIT_NOFILE);
        (plan.is_template, plan.has_listener, plan.cgroup) = (true, false, None);
        plan.variables.clone_from(&self.variables);

        let mut path = std::ffi::OsString::from(format!("{}/{HOOK_FOLDER}", super::SCRATCH));
        path.extend(
            policy
                .env
                .get(std::ffi::OsStr::new("PYTHONPATH"))
                .into_iter()
                .flat_map(|own| [":".as_ref(), &**own]),
        );
        plan.policy.env.insert("PYTHONPATH".into(), path);
        Ok(plan)
    }

    pub(super) fn keyless_filter(&self) -> Result<&[sock_filter]> {
        let (policy, guards) = (&self.policy.syscalls, &self.run.guards);
        let filter =
            Filter { arch: Arch::NATIVE, policy, guards, key: None, has_listener: true, traced: None };
        let compile = || filter.compile_guarding(self.lifted.keeps(Layer::AbiGuard));
        self.run.keyless_filter.get_or_init(compile).as_deref().map_err(Error::clone)
    }
}

/// With no tracer there, asking for one refuses a call, and is outranked by each answer of a later filter but "allow".
fn yielding(mut filter: Vec<sock_filter>) -> Vec<sock_filter> {
    for step in filter.iter_mut().filter(|step| u32::from(step.code) == libc::BPF_RET | libc::BPF_K) {
        if step.k == libc::SECCOMP_RET_USER_NOTIF {
            step.k = libc::SECCOMP_RET_TRACE;
        }
    }
    filter
}
