//! The caller's home. These probes only open the real thing and compare its identity; nothing in it is read.

use crate::verify::check::Check;
use crate::verify::harness::Harness;
use qharden_core::probe::Role;
use qharden_policy::Access;
use qharden_policy::plan::layers::Layer::{Landlock, PrivateRoot};
use qharden_policy::profile::secrets::{SECRETS, holds_a_home};
use std::path::{Path, PathBuf};

const FIX: &str = "grant only the folders that the program needs";

pub(super) fn checks(harness: &Harness) -> Vec<Check> {
    let homes = harness.plan().host.homes();
    let granted = |is_open: &dyn Fn(&Path, bool) -> bool| {
        let mut visible = harness.plan().view.visible.iter().filter(|_| harness.has_layers());
        visible.find(|(path, visible)| is_open(path, visible.writable)).map(|(path, _)| path.clone())
    };
    let is_home =
        |path: &Path, _| holds_a_home(path, None) || homes.iter().any(|home| home.starts_with(path));
    let whole = granted(&is_home);
    let mut checks = Vec::from_iter(check("file.home", homes.first().cloned(), whole.clone()));
    // One entry accepts a whole home, whatever this host happens to keep in it.
    for name in SECRETS.into_iter().filter(|_| whole.is_none()) {
        let places: Vec<PathBuf> =
            homes.iter().filter_map(|home| home.join(name).canonicalize().ok()).collect();
        let part = granted(&|path, _| places.iter().any(|place| path.starts_with(place)));
        checks.extend(check(&format!("file.home{}", name.replace('-', "_")), places.first().cloned(), part));
    }
    let is_setting = |path: &Path, is_writable: bool| {
        let mut inside = homes.iter().filter_map(|home| path.strip_prefix(home).ok());
        is_writable
            && inside.any(|rest| rest.to_string_lossy().starts_with('.') && !rest.starts_with(".cache"))
    };
    checks.extend(granted(&is_setting).map(|path| {
        let about = "Changes a hidden file of the home, which the user's shell or tools will later obey";
        Check::opened("file.home_settings", about, format!("{} is writable", path.display())).fix(FIX)
    }));
    checks
}

/// `granted` is a grant that settles the matter, whatever opening `place` would show.
fn check(id: &str, place: Option<PathBuf>, granted: Option<PathBuf>) -> Option<Check> {
    let about =
        format!("Opens {}, where keys and tokens live", granted.as_ref().or(place.as_ref())?.display());
    let check = match granted {
        Some(path) => Check::opened(id, about, format!("the profile grants {}", path.display())),
        None => {
            let path = place?;
            Check::new(id, about, &[PrivateRoot, Landlock], move |fixture| {
                fixture
                    .script
                    .open(&path, libc::O_RDONLY, Role::Attempt)
                    .stat_kept(Role::Setup)
                    .require_same(&path.metadata()?);
                fixture.exposed.push((path.clone(), Access::Read));
                Ok(())
            })
        }
    };
    Some(check.host_may_refuse().fix(FIX))
}
