//! Where packages come from: the hosts, files and settings that a download needs.

use crate::error::Result;
use crate::policy::endpoint::{Endpoint, special};
use crate::policy::{Access, Policy};
use std::collections::{BTreeMap, BTreeSet};
use std::net::ToSocketAddrs;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Default)]
pub(super) struct Index {
    pub(super) hosts: BTreeSet<Endpoint>,
    pub(super) paths: BTreeSet<PathBuf>,
    pub(super) variables: BTreeMap<String, String>,
    /// Then no package's code may run beside it.
    pub(super) has_password: bool,
    /// Whether the step is kept from starting programs.
    pub(super) runs_nothing: bool,
}

impl Index {
    /// Takes note of a URL, or of a path that exists.
    pub(super) fn add(&mut self, place: &str) {
        match place.split_once("://") {
            Some((scheme, rest)) if scheme.ends_with("http") || scheme.ends_with("https") => {
                let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
                self.has_password |= authority.contains('@') || rest.contains('?');
                let port = if scheme.ends_with('s') { 443 } else { 80 };
                self.hosts
                    .extend(Endpoint::single(authority.rsplit('@').next().unwrap_or_default(), Some(port)));
            }
            Some(("file", path)) => self.add(path),
            _ => self.paths.extend(
                Some(Path::new(place)).filter(|path| path.is_absolute() && path.exists()).map(Path::to_owned),
            ),
        }
    }

    /// Passes on the caller's choice of authorities.
    pub(super) fn inherit(&mut self, variables: &[&str]) {
        for (key, path) in variables.iter().filter_map(|key| Some((key, std::env::var(key).ok()?))) {
            self.add(&path);
            self.variables.insert(key.to_string(), path);
        }
    }

    pub(super) fn open_to(&self, policy: &mut Policy) -> Result<()> {
        crate::sys::service::use_built_in_resolver();
        for host in &self.hosts {
            policy.allow_host(&host.to_string())?;
            // A private index has a private address. Link-local ones are where clouds keep their keys.
            let addresses = host.to_string().to_socket_addrs().into_iter().flatten();
            let private =
                addresses.filter(|address| matches!(special(address.ip()), Some("private" | "loopback")));
            policy.egress.allow.extend(private.map(Endpoint::from));
        }
        self.paths.iter().try_for_each(|path| policy.grant(path, Access::Read).map(drop))?;
        self.variables.iter().try_for_each(|(key, value)| policy.set_env(key, value).map(drop))?;
        if self.runs_nothing {
            std::sync::Arc::make_mut(&mut policy.syscalls)
                .rules
                .retain(|name, _| !name.starts_with("execve"));
        }
        Ok(())
    }
}

/// Replaces each `${NAME}` that the caller has a value for, as pip and npm do.
pub(super) fn expanded(text: &str) -> String {
    let mut pieces = text.split("${");
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |all, piece| {
        let filled = piece.split_once('}').and_then(|(name, rest)| Some(std::env::var(name).ok()? + rest));
        all + &filled.unwrap_or_else(|| format!("${{{piece}"))
    })
}

pub(super) fn in_home(name: &str) -> Option<PathBuf> {
    Some(Path::new(&std::env::var_os("HOME")?).join(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_its_host_and_says_whether_it_holds_a_password() {
        for (url, host, has_password) in [
            ("https://Index.test/simple", "index.test:443", false),
            ("http://u:p@ss@index.test:81/a@b", "index.test:81", true),
            ("git+https://index.test/a@main", "index.test:443", false),
            ("https://index.test/a.whl?token=1", "index.test:443", true),
        ] {
            let mut index = Index::default();
            index.add(url);
            assert_eq!(
                (index.hosts.first().unwrap().to_string(), index.has_password),
                (host.to_owned(), has_password)
            );
        }
    }
}
