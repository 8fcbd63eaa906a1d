//! What a run may reach outside: hosts, and upstreams for which qharden adds a secret.

use super::endpoint::Endpoint;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::PathBuf;

/// Where the proxy listens, on the run's own loopback. No program can want a port this low for itself.
pub const PROXY: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 888));
/// Headers that are about one connection, or are set anew.
pub const HOP_BY_HOP: [&str; 12] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
pub const SECRET_MARK: &str = "{secret}";
pub(crate) const PLACEHOLDER: &str = "qharden-placeholder";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Egress {
    pub allow: BTreeSet<Endpoint>,
    pub credentials: BTreeMap<String, Credential>,
    /// The run gets a proxy even if that refuses everything, to hear what is asked for.
    #[serde(skip)]
    pub listens: bool,
}

impl Egress {
    pub fn is_open(&self) -> bool {
        self.listens || !self.allow.is_empty() || !self.credentials.is_empty()
    }

    pub fn allows(&self, endpoint: &Endpoint) -> bool {
        self.allow.iter().any(|entry| entry.covers(endpoint))
    }
}

/// Where a secret is kept. A policy never holds the secret itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Secret {
    Variable(String),
    File(#[serde(serialize_with = "crate::text::path_bytes")] PathBuf),
}

impl std::fmt::Display for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            // Many keys would pass for a name, and may have been pasted in its place.
            Secret::Variable(name) if name.len() > 19 && name.contains(char::is_lowercase) => {
                write!(f, "the variable that `from_env` names")
            }
            Secret::Variable(name) => write!(f, "the variable {}", crate::text::quoted(name)),
            Secret::File(path) => write!(f, "the file {}", crate::text::quoted(path)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Upstream {
    pub is_tls: bool,
    pub endpoint: Endpoint,
    /// Empty, or a path with no slash at its end.
    pub base: String,
}

impl Upstream {
    pub fn parse(url: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = url.trim().split_once("://").ok_or("a URL starts with https://")?;
        let (is_tls, port) = match scheme.to_ascii_lowercase().as_str() {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return Err("a URL starts with https://"),
        };
        let (authority, base) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let endpoint = Endpoint::single(authority, Some(port))?;
        Ok(Self { is_tls, endpoint, base: prefix(base)? })
    }

    pub fn authority(&self) -> String {
        self.endpoint.authority(if self.is_tls { 443 } else { 80 })
    }
}

impl std::fmt::Display for Upstream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "http{}://{}{}", if self.is_tls { "s" } else { "" }, self.authority(), self.base)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    pub secret: Secret,
    pub upstream: Upstream,
    /// A name, and a value that holds [`SECRET_MARK`].
    pub header: (String, String),
    /// Empty means any.
    pub methods: BTreeSet<String>,
    /// Prefixes below the upstream's own path. Empty means any.
    pub paths: BTreeSet<String>,
    /// The authorities to trust in place of the host's.
    pub ca: Option<String>,
    /// The variables in which the program finds the base URL and the placeholder.
    pub url_env: String,
    pub key_env: String,
}

impl Credential {
    /// TRACE would send the secret back, and CONNECT asks for a tunnel.
    pub fn allows_method(&self, method: &str) -> bool {
        let is_plain = method.bytes().all(|byte| byte.is_ascii_uppercase());
        is_plain
            && !["TRACE", "TRACK", "CONNECT"].contains(&method)
            && (self.methods.is_empty() || self.methods.contains(method))
    }

    pub fn allows_path(&self, path: &str) -> bool {
        is_plain_path(path) && (self.paths.is_empty() || self.paths.iter().any(|start| is_below(path, start)))
    }
}

pub fn is_below(path: &str, start: &str) -> bool {
    path.strip_prefix(start).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// A path as a profile gives it, without the slash at its end.
pub fn prefix(path: &str) -> Result<String, &'static str> {
    let is_fit = is_plain_path(path) && !path.contains(['?', '*']);
    let cause = "a path starts with `/`, and has no `.` or `..` part, no `*`, no space and no query";
    is_fit.then(|| path.trim_end_matches('/').to_owned()).ok_or(cause)
}

/// Whether no server could take a part of `path` for a step up, however often it decodes it.
fn is_plain_path(path: &str) -> bool {
    const MOST_ENCODINGS: usize = 3;
    let mut bytes = path.as_bytes().to_vec();
    (0..MOST_ENCODINGS).for_each(|_| bytes = percent_decoded(&bytes));
    let is_step = |part: &str| {
        let part = part.split([';', '?', '#']).next().unwrap_or_default();
        part.contains('.') && part.chars().all(|c| ".．․‥ ".contains(c))
    };
    (path.is_empty() || path.starts_with('/'))
        && !path.starts_with("//")
        && path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#')
        && percent_decoded(&bytes) == bytes
        && str::from_utf8(&bytes).is_ok_and(|text| {
            !text.contains(char::is_control) && !text.contains("%u") && !text.split(['/', '\\']).any(is_step)
        })
}

fn percent_decoded(mut rest: &[u8]) -> Vec<u8> {
    let (mut decoded, digit) = (Vec::new(), |byte: &u8| char::from(*byte).to_digit(16));
    while let [first, after @ ..] = rest {
        let (byte, length) = match (first, after.first().and_then(digit), after.get(1).and_then(digit)) {
            (b'%', Some(high), Some(low)) => ((high * 16 + low) as u8, 3),
            _ => (*first, 1),
        };
        decoded.push(byte);
        rest = &rest[length..];
    }
    decoded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_step_up_is_a_plain_path() {
        let odd = "/a/../b /a/.. /a/%2e%2E/b /a/%252e%252e/b /a/..%2fb /a/..%5cb /a\\..\\b /a/..;x/b /a/%c0%ae%c0%ae/b \
            /a/..%20/b /a/.%09./b /a/%u002e%u002e/b /a/./b //other/a a /a#b /a/%2525252e";
        odd.split(' ').for_each(|path| assert!(!is_plain_path(path), "{path}"));
        let fine = ["", "/", "/a/b.c/..d", "/projects/a%2Fb", "/caf%C3%A9", "/100%"];
        fine.into_iter().for_each(|path| assert!(is_plain_path(path), "{path}"));
    }

    #[test]
    fn a_prefix_ends_at_a_slash() {
        assert!(is_below("/chat", "/chat") && is_below("/chat/x", "/chat") && !is_below("/chatter", "/chat"));
    }
}
