//! Builds the private root that the plan describes, and moves init into it.

use super::message::{During, Failure, Handle, Message, Stage};
use super::scratch::Scratch;
use super::{Lifetime, Setup, network};
use crate::plan::Plan;
use crate::plan::root::{Bind, Entry, Node, Root};
use crate::sys::{fd, landlock, mount};
use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat};
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sched::CloneFlags;
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{faccessat, fchdir, pivot_root, symlinkat};
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const INERT: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC;

/// Clones and restricts each granted mount. None is attached yet.
pub(super) fn open_grants(plan: &Plan, trees: &mut [Option<OwnedFd>]) -> Result<(), Failure> {
    let open = |bind: &Bind, slot: &mut Option<OwnedFd>| {
        let tree = match slot.take() {
            Some(tree) => tree,
            None => mount::clone_tree(fd::pin(AT_FDCWD, &bind.source)?.as_fd())?,
        };
        mount::restrict_tree(slot.insert(tree).as_fd(), bind.attributes)
    };
    let binds = plan.root.iter().flat_map(|root| &root.binds);
    for (index, (bind, slot)) in binds.zip(trees).enumerate() {
        open(bind, slot).during_item(Stage::OpenGrant, index)?;
    }
    Ok(())
}

/// Afterwards the scratch folder is the working folder, and the supervisor has a handle on it.
pub(super) fn enter(setup: &Setup, trees: &mut [Option<OwnedFd>]) -> Result<Scratch, Failure> {
    if setup.plan.has(CloneFlags::CLONE_NEWNS) {
        let (none, flags) = (None::<&CStr>, MsFlags::MS_REC | MsFlags::MS_PRIVATE);
        nix::mount::mount(none, c"/", none, flags, none).during(Stage::Root)?;
    }
    let scratch = match &setup.plan.root {
        Some(root) => enter_private_root(setup, root, trees)?,
        None => stay_on_host(setup)?,
    };
    fchdir(&scratch.folder).during(Stage::Scratch)?;
    setup.tell(Message::Here(Handle::Scratch), Some(scratch.folder.as_fd())).during(Stage::Scratch)?;
    if let Some(folder) = &scratch.shared_memory {
        setup.tell(Message::Here(Handle::SharedMemory), Some(folder.as_fd())).during(Stage::Scratch)?;
    }
    Ok(scratch)
}

/// The last part of the set-up, once init is in the run's network namespace.
pub(super) fn finish_proc(plan: &Plan) -> Result<(), Failure> {
    if !plan.has(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID) {
        return Ok(());
    }
    let proc = fd::pin(AT_FDCWD, c"/proc").during(Stage::Proc)?;
    network::bound_tcp_buffers(plan, proc.as_fd())?;
    // A template's forks write their id maps through this /proc.
    if plan.root.is_some() && !plan.is_template {
        mount::seal(proc.as_fd()).during(Stage::Proc)?;
    }
    Ok(())
}

fn stay_on_host(setup: &Setup) -> Result<Scratch, Failure> {
    if setup.plan.has(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID) {
        let proc = new_proc()?;
        attach_at(AT_FDCWD, c"/proc", proc.as_fd()).during(Stage::Proc)?;
    }
    let path = setup.host_scratch.ok_or(Errno::EINVAL).during(Stage::Scratch)?;
    if !setup.scratch.continues() {
        mkdirat(AT_FDCWD, path, Mode::S_IRWXU).during(Stage::Scratch)?;
    }
    let folder = fd::pin(AT_FDCWD, path).during(Stage::Scratch)?;
    // With no root of its own to hold this link, node finds it here.
    if let Some(modules) = setup.plan.node_modules.as_ref().filter(|_| !setup.scratch.continues()) {
        symlinkat(modules.as_c_str(), &folder, c"node_modules").during(Stage::Scratch)?;
    }
    let rights = setup.plan.confinement.as_ref().map_or(0, |confinement| confinement.scratch_rights);
    allow(setup, folder.as_fd(), rights).during(Stage::Landlock)?;
    Ok(Scratch { folder, shared_memory: None })
}

fn enter_private_root(setup: &Setup, root: &Root, trees: &mut [Option<OwnedFd>]) -> Result<Scratch, Failure> {
    let top = mount::create(c"tmpfs", &[(c"mode", c"755")], INERT).during(Stage::Root)?;
    attach_at(AT_FDCWD, c"/", top.as_fd()).during(Stage::Root)?;
    allow(setup, top.as_fd(), root.top_rights).during(Stage::Landlock)?;

    let (mut scratch, mut shared_memory) = (None, None);
    for (index, entry) in root.entries.iter().enumerate() {
        let made = match &entry.node {
            Node::Proc => Some(new_proc()?),
            Node::Bind(bind) => Some(take_grant(root, trees, *bind).during_item(Stage::UseGrant, *bind)?),
            _ => None,
        };
        let made = match place(setup, top.as_fd(), entry, made) {
            // An earlier command has had this folder, and may have put a link in the place of a mount point.
            Err(Errno::EEXIST) if setup.scratch.continues() => match entry.node {
                Node::Link(_) => Ok(None),
                _ => fd::pin(&top, &entry.path).map(|_| None),
            },
            made => made,
        };
        let made = made.during_item(Stage::Entry, index)?;
        match entry.node {
            Node::Scratch { .. } => scratch = made,
            Node::SharedMemory { .. } => shared_memory = made,
            _ => {}
        }
    }
    mount::seal(top.as_fd()).during(Stage::Root)?;

    // The old root ends up stacked on the new one, from where it is detached.
    fchdir(&top).and_then(|()| pivot_root(c".", c".")).during(Stage::Root)?;
    umount2(c".", MntFlags::MNT_DETACH).during(Stage::Root)?;
    Ok(Scratch { folder: scratch.ok_or(Errno::ENOENT).during(Stage::Scratch)?, shared_memory })
}

/// Creates or mounts one entry, and gives it its Landlock rule.
fn place(
    setup: &Setup,
    top: BorrowedFd,
    entry: &Entry,
    mount: Option<OwnedFd>,
) -> nix::Result<Option<OwnedFd>> {
    let path = entry.path.as_c_str();
    let tmpfs =
        |attributes: u64| mount::create(c"tmpfs", &[(c"mode", c"700"), (c"huge", c"never")], attributes);
    let mount = match &entry.node {
        Node::Folder => return mkdirat(top, path, Mode::from_bits_truncate(0o755)).map(|()| None),
        Node::Link(target) => return symlinkat(target.as_c_str(), top, path).map(|()| None),
        Node::File(content) => {
            let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
            let file = openat(top, path, flags, Mode::from_bits_truncate(0o644))?;
            fd::write_all(&file, content)?;
            return allow(setup, file.as_fd(), entry.rights).map(|()| None);
        }
        Node::Scratch { attributes } => match setup.scratch {
            Lifetime::Continues(earlier) => nix::unistd::dup(earlier.ok_or(Errno::EBADF)?)?,
            _ => tmpfs(*attributes)?,
        },
        Node::SharedMemory { attributes } => tmpfs(*attributes)?,
        Node::Proc | Node::Bind(_) => mount.ok_or(Errno::EBADF)?,
    };
    attach_at(top, path, mount.as_fd())?;
    // A mount can be attached once, and copied only while it is.
    if matches!(entry.node, Node::Scratch { .. }) && !matches!(setup.scratch, Lifetime::OneRun) {
        setup.tell(Message::Here(Handle::NextScratch), Some(mount::clone_alone(mount.as_fd())?.as_fd()))?;
    }
    allow(setup, mount.as_fd(), entry.rights)?;
    Ok(Some(mount))
}

/// A file or folder that the program's user could not use is refused now, not met as a puzzling EACCES later.
fn take_grant(root: &Root, trees: &mut [Option<OwnedFd>], index: usize) -> nix::Result<OwnedFd> {
    let tree = trees.get_mut(index).and_then(Option::take).ok_or(Errno::EBADF)?;
    let bind = root.binds.get(index).ok_or(Errno::EBADF)?;
    if !bind.needed.is_empty() {
        faccessat(&tree, c"", bind.needed, AtFlags::AT_EMPTY_PATH)?;
    }
    Ok(tree)
}

fn attach_at(from: BorrowedFd, path: &CStr, mount: BorrowedFd) -> nix::Result<()> {
    mount::attach(mount, fd::pin(from, path)?.as_fd())
}

fn allow(setup: &Setup, path: BorrowedFd, rights: u64) -> nix::Result<()> {
    match setup.ruleset {
        Some(ruleset) if rights != 0 => landlock::allow_beneath(ruleset, path, rights),
        _ => Ok(()),
    }
}

/// A /proc in which the program sees its own processes, and not init with the caller's command line.
fn new_proc() -> Result<OwnedFd, Failure> {
    mount::create(c"proc", &[(c"hidepid", c"ptraceable")], INERT).during(Stage::Proc)
}
