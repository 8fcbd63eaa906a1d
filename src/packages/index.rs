//! Where packages come from: the hosts, files and settings that a download needs.

use qharden_policy::endpoint::{Endpoint, Host, special};
use qharden_policy::error::Result;
use qharden_policy::{Access, Policy};
use std::collections::{BTreeMap, BTreeSet};
use std::net::ToSocketAddrs;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Default)]
pub(super) struct Index {
    pub(super) hosts: BTreeSet<Endpoint>,
    pub(super) downloads: BTreeSet<Endpoint>,
    pub(super) paths: BTreeSet<PathBuf>,
    pub(super) variables: BTreeMap<String, String>,
    /// Then no package's code may run beside it.
    pub(super) has_password: bool,
    /// Whether the step is kept from starting programs.
    pub(super) runs_nothing: bool,
}

impl Index {
    /// Takes note of an index's URL, or of a path that exists.
    pub(super) fn add(&mut self, place: &str) {
        match (self.host_of(place), place.split_once("://")) {
            (Some(host), _) => drop(self.hosts.insert(host)),
            (None, Some((scheme, path))) if scheme.eq_ignore_ascii_case("file") => self.add(path),
            _ => self.paths.extend(
                Some(Path::new(place)).filter(|path| path.is_absolute() && path.exists()).map(Path::to_owned),
            ),
        }
    }

    /// Takes note of one package's URL, which opens no private address.
    pub(super) fn add_download(&mut self, url: &str) {
        match self.host_of(url) {
            Some(host) => drop(self.downloads.insert(host)),
            None => self.add(url),
        }
    }

    fn host_of(&mut self, url: &str) -> Option<Endpoint> {
        let (scheme, rest) = url.split_once("://")?;
        self.has_password |= without_password(url) != url;
        let scheme = scheme.to_ascii_lowercase();
        let port = [("https", 443), ("http", 80)].into_iter().find(|(end, _)| scheme.ends_with(end))?.1;
        Endpoint::single(rest.split(['/', '?', '#']).next()?.rsplit('@').next()?, Some(port)).ok()
    }

    /// Passes on the caller's choice of authorities.
    pub(super) fn inherit(&mut self, variables: &[&str]) {
        for (key, path) in variables.iter().filter_map(|key| Some((key, std::env::var(key).ok()?))) {
            self.add(&path);
            self.variables.insert(key.to_string(), path);
        }
    }

    pub(super) fn open_to(&self, policy: &mut Policy) -> Result<()> {
        qharden_core::sys::use_built_in_resolver();
        let kind =
            |host: &Endpoint| if let Host::Address(address) = host.host { special(address) } else { None };
        for host in self.downloads.iter().filter(|host| kind(host).is_none()) {
            policy.allow_host(&host.to_string())?;
        }
        let is_metadata =
            |host: &Endpoint| matches!(host.host, Host::Address(address) if is_for_metadata(address));
        for host in self.hosts.iter().filter(|host| !is_metadata(host)) {
            policy.allow_host(&host.to_string())?;
            // A private index has a private address, and some mirrors borrow one meant for documentation.
            let addresses = host.to_string().to_socket_addrs().into_iter().flatten();
            let private = addresses.filter(|address| {
                matches!(special(address.ip()), Some("private" | "loopback" | "documentation"))
                    && !is_for_metadata(address.ip())
            });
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

/// A URL without its login and its query, either of which can hold a password.
pub(super) fn without_password(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else {
        return url.to_owned();
    };
    let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    format!(
        "{scheme}://{}{}",
        authority.rsplit('@').next().unwrap_or_default(),
        rest.split('?').next().unwrap_or_default()
    )
}

/// A text in which no URL has a login or a query.
pub(crate) fn without_passwords(text: &str) -> String {
    String::from_iter(text.split_inclusive([' ', '\n']).map(|word| {
        let url = word.trim_end();
        without_password(url) + &word[url.len()..]
    }))
}

/// Where clouds keep their keys.
fn is_for_metadata(address: std::net::IpAddr) -> bool {
    const KNOWN: [&str; 4] = ["100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254"];
    special(address) == Some("link-local")
        || KNOWN.iter().any(|known| known.parse() == Ok(address.to_canonical()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_its_host_and_says_whether_it_holds_a_password() {
        for (url, host, has_password) in [
            ("https://Index.test/simple", "index.test:443", false),
            ("http://u:p@ss@index.test:81/a@b", "index.test:81", true),
            ("--index-url=HTTPS://u:cGFzcw==@index.test/a", "index.test:443", true),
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

    #[test]
    fn a_package_cannot_open_a_private_address_nor_an_index_a_link_local_one() {
        let (mut index, mut policy) = (Index::default(), Policy::load("python").unwrap());
        for url in ["http://10.0.0.1/a.whl", "http://169.254.169.254/", "http://192.175.48.1/a.whl"] {
            index.add_download(url);
        }
        index.add("http://169.254.169.254/");
        index.add("http://100.100.100.200/");
        index.add("http://[fd00:ec2::254]/");
        index.open_to(&mut policy).unwrap();
        assert_eq!(Vec::from_iter(policy.egress.allow.iter().map(Endpoint::to_string)), ["192.175.48.1:80"]);
    }
}
