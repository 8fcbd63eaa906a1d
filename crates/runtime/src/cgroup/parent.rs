//! Finds the cgroup below which runs get their own, and makes it ready.

use nix::fcntl::{Flock, FlockArg};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use qharden_policy::error::{Error, Result, describe};
use qharden_policy::host::CgroupParent;
use qharden_policy::text::quoted;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;

const MOUNT: &str = "/sys/fs/cgroup";
pub(crate) const RUN_PREFIX: &str = "qharden-run-";
/// A cgroup that has controllers below it can hold no process, so qharden moves itself here.
const OWN_LEAF: &str = "qharden-supervisor";

fn is_version_2(path: &Path) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC)
}

/// A cgroup that is named must work. The caller's own is used if it can be; the inner error says why not.
pub fn find(named: Option<&Path>) -> Result<Result<CgroupParent, String>> {
    static OWN: OnceLock<Result<CgroupParent, String>> = OnceLock::new();
    let Some(path) = named else {
        return Ok(OWN.get_or_init(own).clone());
    };
    // As /proc/PID/cgroup spells it, or as a folder.
    let below_mount = Path::new(MOUNT).join(path.strip_prefix("/").unwrap_or(path));
    let found = [path, &below_mount]
        .into_iter()
        .find(|path| is_version_2(path))
        .and_then(|path| path.canonicalize().ok());
    let prepared =
        found.ok_or_else(|| "it is no cgroup of version 2".to_owned()).and_then(|path| prepare(&path));
    prepared.map(Ok).map_err(|cause| Error::host(format!("cannot use the cgroup {}: {cause}", quoted(path))))
}

fn own() -> Result<CgroupParent, String> {
    if !is_version_2(Path::new(MOUNT)) {
        return Err(format!("{MOUNT} is not cgroup v2"));
    }
    let table = fs::read_to_string("/proc/self/cgroup").map_err(describe)?;
    let own = table.lines().find_map(|line| line.strip_prefix("0::/")).filter(|path| !path.starts_with(".."));
    let path = Path::new(MOUNT).join(own.ok_or("qharden's cgroup is out of sight")?);
    // Root owns every cgroup, so for root only systemd's mark tells.
    let is_delegated = match nix::unistd::geteuid().as_raw() {
        0 => {
            qharden_core::sys::fd::is_marked(&path, c"trusted.delegate")
                || qharden_core::sys::fd::is_marked(&path, c"user.delegate")
        }
        user => path.metadata().is_ok_and(|found| found.uid() == user),
    };
    if !is_delegated {
        return Err(format!("{} is not delegated to you", path.display()));
    }
    prepare(&path).map_err(|cause| format!("{}: {cause}", path.display()))
}

fn prepare(path: &Path) -> Result<CgroupParent, String> {
    let listed = |file: &str| fs::read_to_string(path.join(file)).map_err(describe);
    let (offered, enabled) = (listed("cgroup.controllers")?, listed("cgroup.subtree_control")?);
    let has = |list: &str, name: &str| list.split_whitespace().any(|known| known == name);
    if let Some(name) = ["memory", "pids"].into_iter().find(|name| !has(&offered, name)) {
        return Err(format!("it lacks the {name} controller"));
    }
    let missing =
        ["memory", "pids", "cpu"].into_iter().filter(|name| has(&offered, name) && !has(&enabled, name));
    let change: String = missing.map(|name| format!("+{name} ")).collect();
    if !change.is_empty() {
        let myself = std::process::id().to_string();
        match listed("cgroup.procs")?.trim() {
            // Only the root of all cgroups, which has no type, may hold processes and have controllers.
            others if others.is_empty() || !path.join("cgroup.type").exists() => {}
            only if only == myself => move_aside(path, &myself).map_err(describe)?,
            _ => return Err("it holds other processes".to_owned()),
        }
        fs::write(path.join("cgroup.subtree_control"), change).map_err(describe)?;
    }
    nix::unistd::access(path, nix::unistd::AccessFlags::W_OK).map_err(describe)?;
    remove_stale(path);
    Ok(CgroupParent { path: path.to_owned(), has_cpu: has(&offered, "cpu") })
}

fn move_aside(parent: &Path, pid: &str) -> io::Result<()> {
    fs::create_dir_all(parent.join(OWN_LEAF))?;
    fs::write(parent.join(OWN_LEAF).join("cgroup.procs"), pid)
}

/// A supervisor holds a lock on each of its cgroups, so one that can be locked was left by a killed qharden.
pub fn lock(path: &Path) -> io::Result<Flock<File>> {
    Flock::lock(File::open(path)?, FlockArg::LockExclusiveNonblock).map_err(|(_, errno)| errno.into())
}

fn remove_stale(parent: &Path) {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(RUN_PREFIX)) {
        if let Ok(_held) = lock(&entry.path()) {
            let _ = fs::write(entry.path().join("cgroup.kill"), "1");
            let _ = fs::remove_dir(entry.path());
        }
    }
}
