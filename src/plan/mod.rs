//! A policy made concrete for one host: C strings, mounts, BPF and limits, ready to apply.
//!
//! All that can fail for a reason a person could fix fails here, before any process exists.

pub(crate) mod backstops;
mod interpreter;
pub(crate) mod invocation;
pub(crate) mod layers;
pub(crate) mod paths;
pub(crate) mod root;

use crate::error::{Context, Error, Result};
use crate::host::{Host, NOBODY};
use crate::policy::limits::Limits;
use crate::policy::syscalls::Syscalls;
use crate::policy::tables::Arch;
use crate::policy::{Grant, Policy, Posture};
use crate::seccomp::Filter;
use crate::seccomp::guards::{self, Guard, LauncherKey};
use crate::sys::{self, process::Ids};
use crate::text::quoted;
use backstops::{Backstops, Setting};
use landlock::ABI;
use layers::{Layer, Lifted};
use nix::sched::CloneFlags;
use paths::View;
use root::Root;
use seccompiler::sock_filter;
use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// Where the private root has its scratch folder.
pub(crate) const SCRATCH: &str = "/tmp";
pub(crate) const HOST_NAME: &str = "sandbox";
/// Who the program is inside its user namespace, whoever started it.
pub(crate) const INNER_USER: Ids = Ids { user: 1000, group: 1000 };
/// The first Landlock ABI that can refuse a connection to a socket file.
const ABI_WITH_SOCKET_FILES: u32 = 9;

/// What a tracer is to find out.
#[derive(Clone, Debug)]
pub(crate) enum Tracing {
    /// All that the program needs, and which of its calls this policy already covers.
    Needs(Option<Arc<Syscalls>>),
    Failures,
}

impl Tracing {
    pub(crate) fn base(&self) -> Option<&Syscalls> {
        match self {
            Tracing::Needs(base) => base.as_deref(),
            Tracing::Failures => None,
        }
    }

    fn stops_at(&self) -> fn(&str) -> bool {
        /// Frequent calls that no rule or ceiling makes fail.
        const NEVER_REFUSED: &str = "read pread64 readv lseek close fstat getdents64 futex brk munmap mremap \
            mprotect madvise sched_yield clock_gettime clock_nanosleep getpid gettid getrandom rt_sigaction \
            rt_sigprocmask rt_sigreturn poll ppoll pselect6 epoll_wait epoll_pwait wait4 recvfrom";
        match self {
            Tracing::Needs(_) => |_| true,
            Tracing::Failures => |name| !NEVER_REFUSED.split(' ').any(|known| known == name),
        }
    }
}

/// One command's ceilings and what enforces them.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) is_compile: bool,
    pub(crate) limits: Limits,
    pub(crate) backstops: Backstops,
    pub(crate) guards: Vec<Guard>,
    pub(crate) filter: Option<Vec<sock_filter>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) policy: Policy,
    sha256: OnceLock<String>,
    pub(crate) host: Host,
    pub(crate) lifted: Lifted,
    pub(crate) tracing: Option<Tracing>,
    pub(crate) namespaces: CloneFlags,
    /// Who the program is to the host.
    pub(crate) outer_user: Ids,
    pub(crate) view: View,
    /// Without one, the host's files stay visible and the scratch folder is one of them.
    pub(crate) root: Option<Root>,
    pub(crate) landlock_abi: Option<u32>,
    pub(crate) key: LauncherKey,
    pub(crate) compile: Option<Step>,
    pub(crate) run: Step,
    /// Each guarantee that this plan does not give.
    pub(crate) weaker: Vec<String>,
    /// An error here is kept until a script needs the interpreter; a command does not.
    interpreter: Option<Result<PathBuf>>,
    search_path: OsString,
}

pub(crate) fn c_string(text: impl AsRef<OsStr>) -> Result<CString> {
    let text = text.as_ref();
    CString::new(text.as_bytes()).map_err(|_| Error::input(format!("{} holds a NUL byte", quoted(text))))
}

impl Plan {
    pub(crate) fn new(
        policy: &Policy,
        mut host: Host,
        lifted: Lifted,
        tracing: Option<Tracing>,
    ) -> Result<Self> {
        host.is_root &= lifted.keeps(Layer::RootDrop);
        let is_hardened = policy.posture == Posture::Hardened;
        if tracing.is_some() && !is_hardened {
            return Err(Error::input(format!(
                "the {} posture has no filter, so it cannot be traced",
                policy.posture.name()
            )));
        }
        let kernel_abi = is_hardened.then(|| require_landlock(&host)).transpose()?;
        let landlock_abi = kernel_abi.filter(|_| lifted.keeps(Layer::Landlock));
        let interpreter = policy.interpreter.as_deref().map(interpreter::locate);
        let view =
            view(policy, interpreter.as_ref().and_then(|found| found.as_deref().ok()), &host, &lifted)?;
        let root = kernel_abi.filter(|_| lifted.keeps(Layer::MountNamespace));
        let root = root.map(|abi| root::build(policy, &view, ABI::from(abi as i32), host.is_root, &lifted));
        let namespaces = lifted.namespaces(namespaces(policy.posture));
        let random = || sys::random().cannot("get random bytes");
        let key = LauncherKey([random()?, random()?]);

        let mut weaker = gaps(policy, &view, landlock_abi);
        let setting = Setting {
            host: &host,
            writes_to_host: !is_hardened || view.writable().next().is_some(),
            other_tasks: other_tasks(namespaces)?,
        };
        let mut step = |limits: &Limits, is_compile: bool| -> Result<Step> {
            let limits = &lifted.limits(*limits);
            let guards = guards::for_step(limits, setting.writes_to_host);
            let traced = tracing.as_ref().map(Tracing::stops_at);
            let filter =
                Filter { arch: Arch::NATIVE, policy: &policy.syscalls, guards: &guards, key, traced };
            let filter = (is_hardened && lifted.keeps(Layer::Seccomp))
                .then(|| filter.compile_guarding(lifted.keeps(Layer::AbiGuard)))
                .transpose()?;
            let backstops = backstops::for_step(limits, &setting, &mut weaker);
            Ok(Step { is_compile, limits: *limits, backstops, guards, filter })
        };
        Ok(Self {
            compile: policy.compile.as_ref().map(|compile| step(&compile.limits, true)).transpose()?,
            run: step(&policy.limits, false)?,
            sha256: OnceLock::new(),
            outer_user: if host.is_root { NOBODY } else { host.caller },
            search_path: search_path(policy),
            root: root.transpose()?,
            policy: policy.clone(),
            host,
            lifted,
            tracing,
            namespaces,
            view,
            landlock_abi,
            key,
            weaker,
            interpreter,
        })
    }

    pub(crate) fn sha256(&self) -> &str {
        self.sha256.get_or_init(|| self.policy.sha256())
    }

    /// For a run whose report nobody will see: the digest is a noticeable part of a cold start.
    pub(crate) fn forgo_digest(&self) {
        self.sha256.get_or_init(String::new);
    }

    pub(crate) fn has(&self, namespace: CloneFlags) -> bool {
        self.namespaces.contains(namespace)
    }

    /// Whether the program may be able to make this call.
    pub(crate) fn may_call(&self, syscall: &str) -> bool {
        self.run.filter.is_none() || self.policy.syscalls.may_allow(syscall)
    }

    /// The program's whole environment, as `KEY=VALUE`.
    pub(crate) fn environment(&self, scratch: &Path) -> Result<Vec<CString>> {
        let callers: Vec<_> =
            if self.lifted.keeps(Layer::Environment) { Vec::new() } else { std::env::vars_os().collect() };
        let mut variables = BTreeMap::from([
            (OsStr::new("HOME"), scratch.as_os_str()),
            (OsStr::new("TMPDIR"), scratch.as_os_str()),
            (OsStr::new("PATH"), &self.search_path),
        ]);
        variables.extend(callers.iter().map(|(key, value)| (key.as_os_str(), value.as_os_str())));
        variables.extend(self.policy.env.iter().map(|(key, value)| (key.as_os_str(), value.as_os_str())));
        variables.into_iter().map(|(key, value)| c_string([key, value].join(OsStr::new("=")))).collect()
    }
}

/// Finds what would stop `policy` from running on any host with these files, whatever its kernel.
pub(crate) fn check(policy: &Policy) -> Result<()> {
    let newest = Some(ABI::V10 as u32);
    Plan::new(policy, Host { landlock_abi: newest, ..Host::detect()? }, Lifted::default(), None).map(drop)
}

fn require_landlock(host: &Host) -> Result<u32> {
    host.landlock_abi.ok_or_else(|| {
        Error::host(
            "this host lacks Landlock, which the hardened posture needs: \
             it takes Linux 5.13 or later, with `landlock` in the kernel's lsm= list",
        )
    })
}

fn namespaces(posture: Posture) -> CloneFlags {
    use CloneFlags as F;
    let basic = F::CLONE_NEWUSER | F::CLONE_NEWPID | F::CLONE_NEWNS | F::CLONE_NEWNET;
    match posture {
        Posture::Hardened => basic | F::CLONE_NEWIPC | F::CLONE_NEWUTS | F::CLONE_NEWCGROUP,
        Posture::Namespaced => basic,
        Posture::Bounded => F::empty(),
    }
}

fn view(policy: &Policy, interpreter: Option<&Path>, host: &Host, lifted: &Lifted) -> Result<View> {
    let granted = || policy.grants.iter().map(|(grant, origin)| (grant, origin.as_deref()));
    let view = View::new(granted())?;
    let more = interpreter.map(|path| interpreter::grants(path, &view, host)).transpose()?;
    let exposed = lifted.exposed.iter().filter(|_| !lifted.keeps(Layer::PrivateRoot));
    let exposed =
        exposed.map(|(path, access)| Grant { path: path.clone(), access: *access, if_present: false });
    let more: Vec<Grant> = more.into_iter().flatten().chain(exposed).collect();
    if more.is_empty() {
        Ok(view)
    } else {
        View::new(granted().chain(more.iter().map(|grant| (grant, None))))
    }
}

/// A chosen interpreter's folder comes first, so that its neighbours (pip, javac) match it.
fn search_path(policy: &Policy) -> OsString {
    if let Some(path) = policy.env.get(OsStr::new("PATH")) {
        return path.clone();
    }
    let chosen = policy.interpreter.as_deref().and_then(Path::parent).map(Path::as_os_str);
    let system = interpreter::SYSTEM_PATH.map(OsStr::new);
    let chosen = chosen.filter(|folder| !folder.is_empty() && !system.contains(folder));
    chosen.into_iter().chain(system).collect::<Vec<_>>().join(OsStr::new(":"))
}

/// In a user namespace the kernel counts only init besides the program; outside, all of the user's tasks.
fn other_tasks(namespaces: CloneFlags) -> Result<u64> {
    const ROOM_FOR_THE_HOST: u64 = 1024;
    if namespaces.contains(CloneFlags::CLONE_NEWUSER) {
        return Ok(1);
    }
    let load = <procfs::LoadAverage as procfs::Current>::current().map_err(std::io::Error::other);
    Ok(u64::from(load.cannot("count this host's tasks")?.max) + ROOM_FOR_THE_HOST)
}

fn gaps(policy: &Policy, view: &View, landlock_abi: Option<u32>) -> Vec<String> {
    const UNCONFINED: [&str; 3] = [
        "files: the program can read and change all that its user can, host sockets included",
        "syscalls: none is filtered",
        "ceilings: shared memory that no process maps, and files outside the scratch folder and grants, are not counted",
    ];
    const SHARED: [&str; 2] = [
        "network: the host's is open",
        "processes: the program can see and signal its user's other processes, and so escape its supervisor",
    ];
    let mut gaps = match policy.posture {
        Posture::Hardened => Vec::new(),
        Posture::Namespaced => UNCONFINED.to_vec(),
        Posture::Bounded => [&UNCONFINED[..], &SHARED].concat(),
    };
    let may_hold_sockets = |path: &PathBuf| !root::is_system(path) || path.starts_with("/run");
    if landlock_abi.is_some_and(|abi| abi < ABI_WITH_SOCKET_FILES)
        && ["socket", "socketpair"].iter().any(|call| policy.syscalls.may_allow(call))
        && view.visible.keys().any(may_hold_sockets)
    {
        gaps.push("sockets: before Linux 7.1, a host socket inside a granted folder can be reached");
    }
    if landlock_abi == Some(1) {
        gaps.push("files: before Linux 5.19, Landlock refuses every rename between folders");
    }
    gaps.into_iter().map(str::to_owned).collect()
}
