//! Turns a stage and an errno from the sandbox's set-up into a sentence.

use crate::child::message::{Failure, Stage};
use crate::error::{Error, ErrorKind, Lack, may_pass};
use crate::plan::invocation::Command;
use crate::plan::{Plan, paths};
use crate::text::quoted;
use nix::errno::Errno;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const NO_NAMESPACES: &str = "this host restricts user namespaces, as Docker's default profile and \
    Ubuntu's kernel.apparmor_restrict_unprivileged_userns do";

fn path_of(text: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(text.to_bytes()))
}

/// A quota that is only used up for the moment must not weaken every later run.
fn is_switched_off() -> bool {
    let quota = |kind| std::fs::read_to_string(format!("/proc/sys/user/max_{kind}_namespaces"));
    ["user", "pid", "mnt", "net", "ipc", "uts", "cgroup"]
        .into_iter()
        .any(|kind| quota(kind).is_ok_and(|quota| quota.trim() == "0"))
}

pub(super) fn of_clone(errno: Errno, plan: &Plan) -> Error {
    let cause = match errno {
        _ if plan.namespaces.is_empty() => None,
        Errno::EPERM | Errno::EACCES | Errno::ENOSYS => Some(NO_NAMESPACES),
        Errno::ENOSPC | Errno::EUSERS => Some("a limit under /proc/sys/user is 0 or used up"),
        Errno::EINVAL => {
            Some("this kernel lacks one of the user, PID, mount, network, IPC, UTS and cgroup namespaces")
        }
        _ => None,
    };
    let Some(cause) = cause else {
        return Error::host(format!("cannot start the sandbox: {}", errno.desc())).passing(may_pass(errno));
    };
    let is_used_up = errno == Errno::ENOSPC && !is_switched_off();
    Error::host(format!("cannot create the sandbox's namespaces ({}): {cause}", errno.desc()))
        .showing((!is_used_up).then_some(Lack::Namespaces))
        .passing(is_used_up)
}

pub(super) fn of_id_maps(cause: std::io::Error) -> Error {
    let errno = Errno::from_raw(cause.raw_os_error().unwrap_or(libc::EIO));
    let message = format!("cannot map a user into the user namespace ({})", errno.desc());
    match errno {
        Errno::EPERM | Errno::EACCES | Errno::EROFS => {
            Error::host(format!("{message}: {NO_NAMESPACES}")).showing(Some(Lack::Namespaces))
        }
        // Init has ended already, as it does when it cannot start its helper.
        _ => Error::host(message).passing(may_pass(errno) || matches!(errno, Errno::ESRCH | Errno::ENOENT)),
    }
}

pub(super) fn of_template(errno: Errno) -> Error {
    let mut error = Error::host(format!("cannot get a fork of the warm interpreter: {}", errno.desc()));
    error.blames_template = true;
    error.passing(true)
}

pub(super) fn of_tracer(cause: std::io::Error) -> Error {
    let hint = "kernel.yama.ptrace_scope must be 0 or 1, and qharden not itself be traced with its children";
    Error::host(format!("cannot trace the program ({}): {hint}", crate::error::describe(cause)))
}

pub(super) fn of_setup(Failure { stage, index, errno }: Failure, plan: &Plan, command: &Command) -> Error {
    let root = plan.root.as_ref();
    let grant = root.and_then(|root| root.binds.get(index)).map(|bind| quoted(path_of(&bind.source)));
    let entry =
        root.and_then(|root| root.entries.get(index)).map(|entry| Path::new("/").join(path_of(&entry.path)));
    let (grant, entry) = (grant.unwrap_or_default(), entry.map(quoted).unwrap_or_default());
    let doing = match stage {
        Stage::Exec => return of_exec(errno, index, plan, command),
        Stage::Template => return of_template(errno),
        Stage::Join => "move a fork of the warm interpreter into the sandbox",
        Stage::TakeListener => "take the filter's listener from a warm program",
        Stage::UseGrant if may_pass(errno) => &format!("mount {grant}"),
        Stage::UseGrant => {
            let who = if plan.host.is_root { "`nobody`, who runs the program for root," } else { "you" };
            return Error::input(format!(
                "cannot grant {grant}: {who} cannot use it that way ({})",
                errno.desc()
            ));
        }
        Stage::Descriptors => "set up the program's descriptors",
        Stage::Session => "leave the caller's session",
        Stage::Identity => "change to the sandbox's user",
        Stage::OpenGrant => &format!("mount {grant}"),
        Stage::Root => "build the private root",
        Stage::Entry => &format!("place {entry} in the private root"),
        Stage::Proc => "mount a private /proc",
        Stage::Network => "create the network namespace",
        Stage::Proxy => "listen for the proxy",
        Stage::HostName => "set the host name",
        Stage::Scratch => "create the scratch folder",
        Stage::Script => "copy the script into the scratch folder",
        Stage::SizeScratch => "size the scratch folder",
        Stage::Fork => "start the program",
        Stage::Supervise => "supervise the program",
        Stage::Limits => "set the resource limits",
        Stage::Privileges => "drop privileges",
        Stage::Landlock => "apply Landlock",
        Stage::Listener | Stage::Seccomp => "install the seccomp filter",
        Stage::Cgroup => "enter the run's cgroup",
    };
    let hint = match (stage, errno) {
        (Stage::Proc, Errno::EPERM) => {
            "; the kernel refuses while part of the host's /proc is masked, as in a container"
        }
        (Stage::Identity, Errno::EPERM) if plan.host.is_root && plan.namespaces.is_empty() => {
            "; root needs CAP_SETUID, CAP_SETGID and, for its own files, CAP_SETPCAP and CAP_DAC_OVERRIDE"
        }
        (Stage::Listener, Errno::EBUSY) => "; qharden is inside another sandbox that has a seccomp listener",
        (Stage::Seccomp, Errno::EINVAL | Errno::ENOSYS) => "; this kernel lacks seccomp filters",
        (Stage::Network, Errno::ENOSPC) => "; user.max_net_namespaces is 0 or used up",
        (Stage::Cgroup, Errno::EACCES | Errno::ENOENT) => {
            "; qharden must be started inside the same delegated cgroup as the one that it is to use"
        }
        (Stage::Entry, Errno::ELOOP) => "; a link has taken its place",
        (Stage::Script, Errno::EEXIST) => "; a grant under /tmp has the same name",
        (Stage::HostName | Stage::Network | Stage::OpenGrant | Stage::Root, Errno::EPERM | Errno::EACCES) => {
            &format!("; {NO_NAMESPACES}")
        }
        _ => "",
    };
    let lack = lack_behind(stage, errno, plan);
    Error::host(format!("cannot {doing}: {}{hint}", errno.desc()))
        .showing(lack)
        .passing(lack.is_none() && may_pass(errno))
}

/// Only what the host decides counts: no state of a granted path may talk qharden into a weaker posture.
fn lack_behind(stage: Stage, errno: Errno, plan: &Plan) -> Option<Lack> {
    use Errno::*;
    match (stage, errno) {
        (Stage::Listener, EBUSY | EPERM | EACCES | EINVAL) => Some(Lack::Listener),
        _ if plan.namespaces.is_empty() => None,
        (
            Stage::Identity | Stage::HostName | Stage::Network | Stage::Root | Stage::Proc,
            EPERM | EACCES | ENOSYS,
        )
        | (Stage::OpenGrant | Stage::Entry | Stage::SizeScratch, EPERM | ENOSYS) => Some(Lack::Namespaces),
        (Stage::Network, ENOSPC) if is_switched_off() => Some(Lack::Namespaces),
        _ => None,
    }
}

fn of_exec(errno: Errno, index: usize, plan: &Plan, command: &Command) -> Error {
    let name = command.argv.first().map_or(Path::new(""), |name| path_of(name));
    let tried = command.candidates.get(index).map_or(name, |path| path_of(path));
    let grant_for = |path: &Path| {
        let route = paths::follow(path).ok().filter(|_| path.is_absolute())?;
        Some(plan.view.covering(&route.real).map(|(_, visible)| visible.executable))
    };
    let is_hardened = plan.posture.contains();
    let cause = match (errno, grant_for(tried)) {
        (Errno::ENOENT, _) if command.candidates.len() > 1 => "it is not on the sandbox's PATH",
        (Errno::ENOENT | Errno::EACCES, Some(None)) if is_hardened => {
            "the profile does not show it; add it to filesystem.execute"
        }
        (Errno::ENOENT, Some(_)) => "its loader or #! interpreter is missing; add that to filesystem.execute",
        (Errno::EACCES, Some(Some(false))) if is_hardened => {
            "it is granted, but not under filesystem.execute"
        }
        (Errno::EACCES, None) if is_hardened && !plan.policy.execute_scratch => {
            "files in the scratch folder run only with filesystem.execute_scratch = true"
        }
        (errno, _) => errno.desc(),
    };
    let kind = match errno {
        Errno::ENOENT => ErrorKind::NotFound,
        Errno::ENOMEM | Errno::EAGAIN | Errno::EMFILE | Errno::ENFILE | Errno::EIO => ErrorKind::Host,
        _ => ErrorKind::NotExecutable,
    };
    Error::new(kind, format!("cannot run {}: {cause}", quoted(name))).passing(may_pass(errno))
}
