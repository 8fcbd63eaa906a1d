//! Starts a sandbox's init, and makes sure that nothing of the sandbox outlasts its owner.

use super::failure;
use crate::child::warm::Errand;
use crate::child::{self, Lifetime, Setup, scratch};
use crate::error::{Context, Error, Result, is_shortage};
use crate::plan::invocation::Invocation;
use crate::plan::root::Bind;
use crate::plan::{INNER_USER, Plan, SCRATCH, c_string};
use crate::sys::fd::{above_stdio, pin};
use crate::sys::identity::with_file_ids;
use crate::sys::process::{Child, Ids, pidfd_open};
use crate::sys::{self, mount};
use landlock::{ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr, Scope};
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::CloneFlags;
use nix::sys::socket::{Shutdown, shutdown};
use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

/// A sandbox that is waiting for its first order. Dropping it ends it.
pub(super) struct Spawned {
    pub(super) init: Child,
    pub(super) control: OwnedFd,
    pub(super) gate: Option<OwnedFd>,
    /// As the program sees it.
    pub(super) scratch: PathBuf,
    ends_by_itself: bool,
    /// A scratch folder on the host, and its owner.
    host_scratch: Option<(CString, Ids)>,
}

/// What a run is given besides its plan and its commands.
pub(super) struct Means<'a> {
    pub(super) stdio: [BorrowedFd<'a>; 3],
    pub(super) cgroups: [Option<BorrowedFd<'a>>; 2],
    /// A scratch folder that outlasts the run, with its path as the program sees it.
    pub(super) kept: Option<(&'a Path, Lifetime<'a>)>,
    pub(super) warm: Option<Errand<'a>>,
}

impl<'a> Means<'a> {
    pub(super) fn of(stdio: [BorrowedFd<'a>; 3]) -> Self {
        Self { stdio, cgroups: [None; 2], kept: None, warm: None }
    }
}

pub(super) fn spawn(plan: &Plan, invocation: &Invocation, means: Means) -> Result<Spawned> {
    let Means { stdio, cgroups, kept, warm } = means;
    let (control, inits_end) = sys::socket::pair().cannot("create the control socket")?;
    let supervisor = pidfd_open(std::process::id() as i32).and_then(above_stdio).cannot("open a pidfd")?;
    let has_loopback = plan.policy.loopback && plan.confinement.is_none();
    let ruleset = plan.landlock_abi.map(|abi| ruleset(ABI::from(abi as i32), has_loopback)).transpose()?;
    if let (Some(ruleset), Some(confinement)) = (&ruleset, &plan.confinement) {
        for (path, rights) in &confinement.rules {
            let allowed = pin(AT_FDCWD, path)
                .and_then(|file| sys::landlock::allow_beneath(ruleset.as_fd(), file.as_fd(), *rights));
            allowed.cannot(&format!("grant {}", crate::text::quoted(&*path.to_string_lossy())))?;
        }
    }
    let scratch = kept.map_or_else(|| scratch_path(plan), |(path, _)| Ok(path.to_owned()))?;
    let host_scratch = plan.root.is_none().then(|| c_string(&scratch)).transpose()?;
    let gate =
        plan.tracing.as_ref().map(|_| super::input::shared_pipe()).transpose().cannot("create a pipe")?;
    let setup = Setup {
        plan,
        invocation,
        environment: &plan.environment(&scratch)?,
        host_scratch: host_scratch.as_deref(),
        control: inits_end.as_fd(),
        supervisor: supervisor.as_fd(),
        stdio,
        cgroups,
        ruleset: ruleset.as_ref().map(AsFd::as_fd),
        gate: gate.as_ref().map(|(read, _)| read.as_fd()),
        scratch: kept.map_or(Lifetime::OneRun, |(_, lifetime)| lifetime),
        warm,
    };
    let is_warm = setup.warm.is_some();
    let init = child::spawn(&setup, &mut stand_in_mounts(plan, supervisor.as_fd())).map_err(|errno| {
        if is_warm { failure::of_template(errno) } else { failure::of_clone(errno, plan) }
    })?;
    let spawned = Spawned {
        init,
        control,
        gate: gate.map(|(_, write)| write),
        scratch,
        ends_by_itself: host_scratch.is_some(),
        host_scratch: host_scratch.filter(|_| kept.is_none()).map(|path| (path, plan.outer_user)),
    };

    let pid = spawned.init.pid;
    if plan.has(CloneFlags::CLONE_NEWUSER) && !is_warm {
        // Only root may, and must, drop its supplementary groups.
        let deny_groups = || fs::write(format!("/proc/{pid}/setgroups"), "deny");
        let denied = if plan.host.is_root { Ok(()) } else { deny_groups() };
        denied.and_then(|()| write_id_maps(pid, INNER_USER, plan.outer_user)).map_err(failure::of_id_maps)?;
    }
    // Should the host run out of memory all the same, the sandbox goes first.
    match fs::write(format!("/proc/{pid}/oom_score_adj"), "1000") {
        // Inside another sandbox, which has seen to that.
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EROFS | libc::EACCES | libc::EPERM)) => {
            Ok(spawned)
        }
        written => written.cannot("set the sandbox's OOM score").map(|()| spawned),
    }
}

fn write_id_maps(pid: i32, inside: Ids, outside: Ids) -> std::io::Result<()> {
    fs::write(format!("/proc/{pid}/uid_map"), format!("{} {} 1", inside.user, outside.user))?;
    fs::write(format!("/proc/{pid}/gid_map"), format!("{} {} 1", inside.group, outside.group))
}

/// An empty ruleset that handles every right the kernel has. Init adds the rules.
fn ruleset(abi: ABI, loopback: bool) -> Result<OwnedFd> {
    let build = || -> Result<Option<OwnedFd>, landlock::RulesetError> {
        let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let mut ruleset = strict.handle_access(AccessFs::from_all(abi))?;
        // Landlock's network rules name single ports, so it can close the loopback but not open all of it.
        if !loopback && !AccessNet::from_all(abi).is_empty() {
            ruleset = ruleset.handle_access(AccessNet::from_all(abi))?;
        }
        if !Scope::from_all(abi).is_empty() {
            ruleset = ruleset.scope(Scope::from_all(abi))?;
        }
        Ok(ruleset.create()?.into())
    };
    let created = build().map_err(|cause| {
        Error::host(format!("cannot create a Landlock ruleset: {cause}")).passing(is_shortage(Errno::last()))
    })?;
    above_stdio(created.ok_or_else(|| Error::host("Landlock enforces nothing on this host"))?)
        .cannot("keep the ruleset")
}

pub(super) fn scratch_path(plan: &Plan) -> Result<PathBuf> {
    if plan.root.is_some() {
        return Ok(SCRATCH.into());
    }
    // No profile can grant /tmp, so there no other run can reach it. `nobody` cannot enter root's own TMPDIR.
    let own = Some(plan.host.temp_folder.as_path()).filter(|_| !plan.host.is_root);
    let mut folders = [Path::new("/tmp")]
        .into_iter()
        .chain(own)
        .chain([Path::new("/var/tmp")])
        .filter_map(|folder| folder.canonicalize().ok());
    // In a grant, it would be open to every other run that has the grant.
    let is_usable = |folder: &PathBuf| {
        plan.view.covering(folder).is_none()
            && nix::unistd::access(folder, nix::unistd::AccessFlags::W_OK).is_ok()
    };
    let none = || {
        Error::host(
            "cannot create the scratch folder: neither TMPDIR, /tmp nor /var/tmp is writable and outside every grant",
        )
    };
    Ok(folders
        .find(is_usable)
        .ok_or_else(none)?
        .join(format!("qharden_{:016x}", sys::random().cannot("get random bytes")?)))
}

/// Under root, mounts on which `nobody` has the rights of the granted path's owner. Where the kernel
/// or the filesystem cannot map owners, the slot stays empty or unmapped, and init checks what is left.
fn stand_in_mounts(plan: &Plan, supervisor: BorrowedFd) -> Vec<Option<OwnedFd>> {
    let mut namespaces = BTreeMap::new();
    let mut mount_for = |bind: &Bind| -> Option<OwnedFd> {
        let owner = bind.stand_in_for?;
        let tree = above_stdio(mount::clone_tree(pin(AT_FDCWD, &bind.source).ok()?.as_fd()).ok()?).ok()?;
        let namespace = match namespaces.entry(owner) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => {
                let holder = child::hold_user_namespace(supervisor).ok()?;
                write_id_maps(holder.pid, owner, plan.outer_user).ok()?;
                slot.insert(File::open(format!("/proc/{}/ns/user", holder.pid)).ok()?)
            }
        };
        let _ = mount::map_owners(tree.as_fd(), namespace.as_fd());
        Some(tree)
    };
    plan.root.iter().flat_map(|root| &root.binds).map(&mut mount_for).collect()
}

impl Drop for Spawned {
    /// Killing init ends a PID namespace and its mounts. What lies on the host, init must clear first.
    fn drop(&mut self) {
        const PATIENCE_MS: u16 = 60_000;
        if !self.ends_by_itself {
            return;
        }
        let _ = shutdown(self.control.as_raw_fd(), Shutdown::Both);
        // Outside a PID namespace, the program can have stopped or killed init.
        let _ = sys::process::signal(self.init.pidfd.as_fd(), libc::SIGCONT);
        let mut exited = [PollFd::new(self.init.pidfd.as_fd(), PollFlags::POLLIN)];
        while poll(&mut exited, PollTimeout::from(PATIENCE_MS)) == Err(Errno::EINTR) {}
        if let Some((path, owner)) =
            self.host_scratch.as_ref().filter(|(path, _)| pin(AT_FDCWD, path).is_ok())
        {
            let _ = with_file_ids(*owner, || scratch::remove_tree(path));
        }
    }
}
