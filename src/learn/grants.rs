//! The fewest grants that meet every need for a path or a link.

use super::places::Places;
use super::tally::{Askers, Need, Tally};
use qharden_policy::Access;
use qharden_policy::plan::paths::{View, follow};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// Each with its reason.
pub(super) type Grants = BTreeMap<(PathBuf, Access), String>;
type Wanted = BTreeMap<(PathBuf, Access), Askers>;

pub(super) fn of(tally: &Tally, places: &Places, base: &View) -> Grants {
    let path_of = |(need, askers): (&Need, &Askers)| match need {
        Need::Path(path, access) => Some(((path.clone(), *access), askers.clone())),
        _ => None,
    };
    let mut wanted: Wanted = tally.needs.iter().filter_map(path_of).collect();
    drop_covered(&mut wanted);
    gather(&mut wanted, places);
    drop_covered(&mut wanted);
    let mut grants: Grants = wanted.into_iter().map(|(grant, askers)| (grant, askers.describe())).collect();
    keep_protection(&mut grants, places, base);
    show_links(&mut grants, tally, base);
    grants
}

/// A read grant inside a writable one would take the right to write away, so it must go.
fn drop_covered(wanted: &mut Wanted) {
    let all: BTreeSet<(PathBuf, Access)> = wanted.keys().cloned().collect();
    wanted.retain(|(path, access), _| {
        let covering: &[Access] = if *access == Access::Read {
            &[Access::Read, Access::Write, Access::Execute]
        } else {
            &[*access]
        };
        let others =
            path.ancestors().flat_map(|folder| covering.iter().map(move |other| (folder.to_owned(), *other)));
        !others.filter(|other| (&other.0, other.1) != (path, *access)).any(|other| all.contains(&other))
    });
}

/// Many parts of one named path become the folder that holds them.
fn gather(wanted: &mut Wanted, places: &Places) {
    for (named, access) in places
        .named
        .iter()
        .flat_map(|named| [Access::Read, Access::Write, Access::Execute].map(|access| (named, access)))
    {
        let parts = || wanted.iter().filter(|((path, its), _)| *its == access && path.starts_with(named));
        let paths: Vec<&Path> = parts().map(|((path, _), _)| path.as_path()).collect();
        let folder = places.common_folder(&paths).map(Path::to_owned);
        if let Some((folder, askers)) =
            folder.zip(parts().map(|(_, askers)| askers).max_by_key(|askers| askers.count).cloned())
        {
            wanted.insert((folder, access), askers);
        }
    }
}

/// The profile must not allow what the envelope did not, as in `--rw project --ro project/.git`.
fn keep_protection(grants: &mut Grants, places: &Places, base: &View) {
    for (path, _) in places
        .view
        .visible
        .iter()
        .filter(|(path, visible)| !visible.writable && !base.visible.contains_key(*path))
    {
        if path.ancestors().any(|folder| grants.contains_key(&(folder.to_owned(), Access::Write))) {
            grants.insert((path.clone(), Access::Read), "stays read-only".to_owned());
        }
    }
}

/// A grant brings the links on its way along, so something that is granted is named through each link.
fn show_links(grants: &mut Grants, tally: &Tally, base: &View) {
    let real = grants.clone();
    let right_at = |path: &Path| {
        let accesses = [Access::Write, Access::Execute, Access::Read];
        let mut candidates =
            path.ancestors().flat_map(|folder| accesses.map(|access| (folder.to_owned(), access)));
        let in_base = base
            .covering(path)
            .map(|(_, visible)| if visible.writable { Access::Write } else { Access::Read });
        candidates.find(|grant| real.contains_key(grant)).map(|(_, access)| access).or(in_base)
    };
    let mut routes = Vec::new();
    for (link, throughs) in tally.routes.iter().filter(|(link, _)| right_at(link).is_none()) {
        let shortest_first = throughs.iter().flat_map(|through| {
            through
                .ancestors()
                .take_while(|path| path.starts_with(link))
                .collect::<Vec<_>>()
                .into_iter()
                .rev()
        });
        let usable = shortest_first.filter(|path| path.to_str().is_some()).find_map(|path| {
            let route = follow(path).ok()?;
            Some((path, right_at(&route.real)?, route))
        });
        routes.extend(usable.map(|usable| (link, usable)));
    }
    routes.sort_by_key(|(_, (.., route))| std::cmp::Reverse(route.links.len()));
    let mut shown = BTreeSet::new();
    for (link, (path, access, route)) in routes {
        if !shown.contains(link) {
            let askers =
                || tally.needs.get(&Need::Link(link.clone())).map(Askers::describe).unwrap_or_default();
            let reason = grants.remove(&(route.real, access)).unwrap_or_else(askers);
            grants.insert((path.to_owned(), access), reason);
            shown.extend(route.links.into_iter().map(|(link, _)| link));
        }
    }
}
