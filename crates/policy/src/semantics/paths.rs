//! Which rights a policy gives on which path. Unlike a run's view, this needs no path to exist.

use crate::plan::{self, paths};
use crate::{Access, Grant, Policy};
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// Stands for the rest of a name in an example of what a `*` matches.
const ANY_ENDING: &str = "…";

/// With the links that this host has on the way followed.
pub fn real(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut real, part| {
        if part == Component::ParentDir {
            real.pop();
            return real;
        }
        real.push(part);
        real.canonicalize().unwrap_or(real)
    })
}

/// For a grant that ends in `*`, its real folder and how the names start.
fn pattern(grant: &Grant) -> Option<(PathBuf, Vec<u8>)> {
    let prefix = grant.path.file_name()?.as_bytes().strip_suffix(b"*").filter(|_| grant.if_present)?;
    Some((real(grant.path.parent()?), prefix.to_vec()))
}

/// Which optional grants are taken to exist when a run starts. One that does not protects nothing from writing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Optional {
    AsHere,
    Present,
    Absent,
}

/// What is granted, and whether that counts against a writable grant around it.
type Right = (Access, bool);

#[derive(Debug, Default)]
pub struct Reach {
    granted: BTreeMap<PathBuf, BTreeSet<Right>>,
    patterns: BTreeMap<PathBuf, Vec<(Vec<u8>, Right)>>,
    hidden: BTreeSet<PathBuf>,
}

impl Reach {
    /// Includes what the interpreter brings, if this host has it.
    pub fn of(policy: &Policy, optional: Optional) -> Self {
        let brought = plan::interpreter_grants(policy).unwrap_or_default();
        let hidden = policy.hidden.keys().map(|path| real(path)).collect();
        Self { hidden, ..Self::new(policy.grants.keys().chain(&brought), optional) }
    }

    pub fn new<'a>(grants: impl IntoIterator<Item = &'a Grant>, optional: Optional) -> Self {
        let mut reach = Self::default();
        for grant in grants {
            let is_sure = !grant.if_present || optional == Optional::Present;
            if let Some((folder, prefix)) = pattern(grant) {
                reach.patterns.entry(folder).or_default().push((prefix, (grant.access, is_sure)));
            }
            for path in paths::expand(grant) {
                let protects = is_sure || (optional == Optional::AsHere && path.exists());
                reach.granted.entry(real(&path)).or_default().insert((grant.access, protects));
            }
        }
        reach
    }

    /// The real paths at which the rights can change. Any other has those of the nearest above it.
    pub fn points(&self) -> impl Iterator<Item = PathBuf> {
        let examples = self.patterns.iter().flat_map(|(folder, patterns)| {
            let name = |prefix: &[u8]| [prefix, ANY_ENDING.as_bytes()].concat();
            patterns.iter().map(move |(prefix, _)| folder.join(std::ffi::OsStr::from_bytes(&name(prefix))))
        });
        self.granted.keys().chain(&self.hidden).cloned().chain(examples)
    }

    pub fn hides(&self, real: &Path) -> bool {
        real.ancestors().any(|path| self.hidden.contains(path))
    }

    /// The innermost grant decides about writing. One that does not write keeps the right to execute from around it.
    pub fn rights(&self, real: &Path) -> BTreeSet<Access> {
        let (mut rights, is_hidden) = (BTreeSet::new(), self.hides(real));
        for path in Vec::from_iter(real.ancestors()).into_iter().rev().filter(|_| !is_hidden) {
            let patterns = path.parent().and_then(|folder| self.patterns.get(folder)).into_iter().flatten();
            let name = path.file_name().unwrap_or_default().as_bytes();
            let matched = patterns.filter(|(prefix, _)| name.starts_with(prefix)).map(|(_, access)| access);
            let own: Vec<&Right> = self.granted.get(path).into_iter().flatten().chain(matched).collect();
            if own.iter().any(|(_, protects)| *protects) {
                rights.retain(|kept| {
                    *kept == Access::Execute && own.iter().all(|(access, _)| *access != Access::Write)
                });
            }
            rights.extend(own.iter().flat_map(|(access, _)| [*access, Access::Read]));
        }
        rights
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::sample::select;

    const PATHS: [&str; 8] = ["a/absent", "a", "a/b", "a/b/c", "a/bb", "a/b*", "link/c", "d"];

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]
        #[test]
        fn rights_are_those_that_a_run_gets(
            grants in proptest::collection::vec((select(&PATHS[..]), select(&[Access::Read, Access::Write, Access::Execute][..])), 0..6)
        ) {
            let top = tempfile::tempdir().unwrap();
            ["a/b/c", "a/bb", "d"].iter().for_each(|path| std::fs::create_dir_all(top.path().join(path)).unwrap());
            std::os::unix::fs::symlink("a/b", top.path().join("link")).unwrap();
            let grants = Vec::from_iter(grants.into_iter().map(|(path, access)| Grant { path: top.path().join(path), access, if_present: true }));
            let (view, reach) = (paths::View::new(grants.iter().map(|grant| (grant, None))).unwrap(), Reach::new(&grants, Optional::AsHere));
            let absent = top.path().join("a/absent");
            let can_create = view.covering(&absent).is_some_and(|(_, visible)| visible.writable);
            prop_assert!(!can_create || reach.rights(&absent).contains(&Access::Write));
            for path in PATHS.iter().filter(|path| !path.ends_with('*') && !path.ends_with("absent")).map(|path| real(&top.path().join(path).join("file"))) {
                for access in [Access::Read, Access::Write, Access::Execute] {
                    let is_given = view.covering(&path).is_some_and(|(_, visible)| visible.allows(access));
                    prop_assert_eq!(reach.rights(&path).contains(&access), is_given, "{:?} {:?}", path, access);
                }
            }
        }
    }
}
