//! One credential: which requests get its secret, and how they travel.

use super::http::Head;
use super::location;
use super::refusal::Refusal;
use super::scrub::Scrubber;
use super::wire::{Socket, Stream};
use qharden_policy::egress::{Credential, PROXY, SECRET_MARK};
use qharden_policy::endpoint::Host;
use qharden_policy::plan::layers::Layer;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use std::collections::BTreeSet;
use std::sync::Arc;

/// With these, a server may take a request for one of another method, path or host, or pack or cut its
/// answer so that the secret could not be found in it.
const WITHHELD: [&str; 12] = [
    "accept-encoding",
    "forwarded",
    "if-range",
    "range",
    "request-range",
    "x-forwarded-",
    "x-host",
    "x-http-method",
    "x-method-override",
    "x-original-",
    "x-override-",
    "x-rewrite-url",
];

pub(super) struct Broker {
    name: String,
    pub(super) credential: Credential,
    secret: String,
    tls: Option<Arc<ClientConfig>>,
    checks: BTreeSet<Layer>,
}

impl Broker {
    pub(super) fn new(
        name: &str,
        credential: &Credential,
        secret: String,
        tls: Option<Arc<ClientConfig>>,
        checks: &BTreeSet<Layer>,
    ) -> Self {
        Self { name: name.to_owned(), credential: credential.clone(), secret, tls, checks: checks.clone() }
    }

    /// Adds the secret to a request for `target` below the base URL, and returns the target upstream.
    pub(super) fn sign(&self, request: &mut Head, target: &str) -> Result<String, Refusal> {
        let (Self { name, credential, .. }, method) = (self, &request.method);
        let path = target.split('?').next().unwrap_or_default();
        let refuse = |key: &str, value: &str, could_be_allowed: bool| {
            let fix = match could_be_allowed {
                true => format!("to allow it, add \"{value}\" to credentials.{name}.{key} in a profile"),
                false => format!("no profile can allow \"{value}\""),
            };
            Err(Refusal::denied("credential", name, format!("{method} {path}"), fix))
        };
        let unlimited = || Credential { methods: [].into(), paths: [].into(), ..credential.clone() };
        match self.checks.contains(&Layer::CredentialScope) {
            true if !credential.allows_method(method) => {
                return refuse("methods", method, unlimited().allows_method(method));
            }
            true if !credential.allows_path(path) => {
                return refuse("paths", path, unlimited().allows_path(path));
            }
            _ => {}
        }
        // Some servers read `_` as `-`.
        let plainly = |name: &str| name.to_ascii_lowercase().replace('_', "-");
        let (header, value) = &credential.header;
        request.headers.retain(|(name, _)| {
            let name = plainly(name);
            name != plainly(header) && !WITHHELD.iter().any(|start| name.starts_with(start))
        });
        request.added.push((header.clone(), value.replace(SECRET_MARK, &self.secret).into()));
        request.added.push(("Accept-Encoding".to_owned(), b"identity".into()));
        let target = format!("{}{target}", credential.upstream.base);
        Ok(if target.starts_with('/') { target } else { format!("/{target}") })
    }

    /// Makes the URLs in the answer to a request for `target` mean to the program what they meant to the upstream.
    pub(super) fn relocate(&self, response: &mut Head, target: &str) {
        let base_url = format!("http://{PROXY}/{}", self.name);
        for (name, value) in &mut response.headers {
            if ["location", "content-location"].iter().any(|known| known.eq_ignore_ascii_case(name)) {
                // Resolving `..` could cut the secret, and the rest of it would not be found.
                if let Some(mut scrubber) = self.to_mask().map(Scrubber::new) {
                    *value = [scrubber.pass(value), scrubber.finish()].concat();
                }
                if let Ok(reference) = str::from_utf8(value) {
                    *value =
                        location::for_program(reference, target, &self.credential.upstream, &base_url).into();
                }
            }
        }
    }

    /// What must not reach the program.
    pub(super) fn to_mask(&self) -> Option<&[u8]> {
        self.checks.contains(&Layer::Scrubbing).then_some(self.secret.as_bytes())
    }

    /// Returns once the upstream has shown that it is who it should be.
    pub(super) fn secure(&self, mut socket: Socket) -> Result<Stream, Refusal> {
        let upstream = &self.credential.upstream;
        if !upstream.is_tls {
            return Ok(Stream::Plain(socket));
        }
        let failed = |cause: &dyn std::fmt::Display| {
            Refusal::unreachable(&upstream.endpoint, format!("TLS failed: {cause}"))
        };
        let name = match &upstream.endpoint.host {
            Host::Address(address) => ServerName::from(*address),
            name => ServerName::try_from(name.to_string()).map_err(|cause| failed(&cause))?,
        };
        let config = self.tls.clone().ok_or_else(|| failed(&"no authority is trusted"))?;
        let mut tls = ClientConnection::new(config, name).map_err(|cause| failed(&cause))?;
        tls.complete_io(&mut socket).map_err(|cause| failed(&cause))?;
        Ok(Stream::Tls(StreamOwned::new(tls, socket).into()))
    }
}
