//! Decides whom the proxy talks to, and dials the very address that it has checked.

use super::refusal::Refusal;
use qharden_policy::egress::Egress;
use qharden_policy::endpoint::{Endpoint, Host, special};
use qharden_policy::error::describe;
use qharden_policy::plan::layers::Layer;
use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

const MOST_TRIED: usize = 8;

pub(super) struct Gate {
    pub(super) egress: Egress,
    pub(super) checks: BTreeSet<Layer>,
}

fn line_for(endpoint: &Endpoint) -> String {
    format!("to allow it, add \"{endpoint}\" to network.allow in a profile")
}

impl Gate {
    pub(super) fn parse(&self, authority: &str, usual_port: Option<u16>) -> Result<Endpoint, Refusal> {
        Endpoint::single(authority, usual_port).or_else(|cause| {
            let parts = authority.rsplit_once(':').filter(|_| !self.checks.contains(&Layer::Allowlist));
            let as_it_is = parts.and_then(|(name, port)| {
                Some(Endpoint { host: Host::Name(name.to_owned()), port: port.parse().ok()? })
            });
            as_it_is.ok_or_else(|| Refusal::denied("network", authority, "not a plain host and port", cause))
        })
    }

    /// Before any lookup, which alone could carry data out.
    pub(super) fn admit(&self, target: &Endpoint) -> Result<(), Refusal> {
        match self.egress.allows(target) || !self.checks.contains(&Layer::Allowlist) {
            true => Ok(()),
            false => Err(Refusal::denied("network", target, "not allowed", line_for(target))),
        }
    }

    /// `claimed` is what the client calls the other end of a tunnel.
    pub(super) fn check_name(&self, target: &Endpoint, claimed: Option<&str>) -> Result<(), Refusal> {
        let named = claimed.map(|name| Endpoint::single(name, Some(target.port)));
        let matches = match (&target.host, &named) {
            (Host::Address(_), None) => true,
            (Host::Address(_), Some(Ok(named))) => named.port == target.port && self.egress.allows(named),
            (_, named) => named.as_ref().is_some_and(|named| named.as_ref() == Ok(target)),
        };
        if matches || !self.checks.contains(&Layer::NameCheck) {
            return Ok(());
        }
        let cause =
            claimed.map_or("the tunnel names no host".to_owned(), |name| format!("the tunnel names {name}"));
        Err(Refusal::denied(
            "network",
            target,
            cause,
            "a tunnel carries TLS or HTTP for the host that it was opened to",
        ))
    }

    pub(super) fn dial(&self, target: &Endpoint) -> Result<TcpStream, Refusal> {
        let addresses = match &target.host {
            Host::Address(address) => vec![SocketAddr::new(*address, target.port)],
            Host::Name(name) | Host::Below(name) => self.resolve(name, target)?,
        };
        let mut cause = String::new();
        for (tried, address) in addresses.iter().take(MOST_TRIED).enumerate() {
            let patience = if tried + 1 == addresses.len() { 20 } else { 2 };
            match TcpStream::connect_timeout(address, Duration::from_secs(patience)) {
                Ok(stream) => return Ok(stream),
                Err(error) => cause = describe(error),
            }
        }
        Err(Refusal::unreachable(target, cause))
    }

    fn resolve(&self, name: &str, target: &Endpoint) -> Result<Vec<SocketAddr>, Refusal> {
        let unknown = || Refusal::unreachable(target, "its name does not resolve");
        let found = (name, target.port).to_socket_addrs().map_err(|_| unknown())?;
        let (usable, closed): (Vec<_>, Vec<_>) = found.partition(|address| {
            special(address.ip()).is_none()
                || self.egress.allow.contains(&Endpoint::from(*address))
                || !self.checks.contains(&Layer::AddressCheck)
        });
        match closed.iter().min() {
            _ if !usable.is_empty() => Ok(usable),
            Some(address) => {
                let cause = format!(
                    "it resolves to the {} address {}",
                    special(address.ip()).unwrap_or_default(),
                    address.ip()
                );
                Err(Refusal::denied("network", target, cause, line_for(&Endpoint::from(*address))))
            }
            None => Err(unknown()),
        }
    }
}
