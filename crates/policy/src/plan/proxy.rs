//! What a plan's proxy is to do, and what confines it.

use super::layers::Layer;
use super::sandbox::closed_ruleset;
use super::{Plan, c_string};
use crate::Policy;
use crate::egress::{Egress, Secret};
use crate::error::Result;
use crate::limits::Limit;
use crate::profile::builtin;
use crate::seccomp::{standalone, to_bytes};
use crate::tables::Arch;
use landlock::{AccessFs, AccessNet};
use nix::sys::resource::Resource;
use qharden_core::spec::{Restriction, Ruleset, User};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::OnceLock;

/// What libc reads to look up a name. Before version 2.34, a glibc that is not static loads libraries for that.
const READABLE: &str = "/etc/gai.conf /etc/host.conf /etc/hosts /etc/nsswitch.conf /etc/resolv.conf /etc/ld.so.cache /lib /lib64";

const CHECKS: [Layer; 5] =
    [Layer::Allowlist, Layer::AddressCheck, Layer::NameCheck, Layer::CredentialScope, Layer::Scrubbing];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProxySpec {
    pub egress: Egress,
    /// Those that it applies to what the program asks for.
    pub checks: BTreeSet<Layer>,
    pub most_connections: u64,
    pub most_traffic: u64,
    pub user: User,
    pub ruleset: Option<Ruleset>,
    pub restrictions: Vec<Restriction>,
}

impl Plan {
    pub fn proxy_spec(&self) -> Result<ProxySpec> {
        static FILTER: OnceLock<Result<Vec<u8>>> = OnceLock::new();
        let compile = || {
            Ok(to_bytes(&standalone(&Policy::from_toml("proxy", builtin::PROXY)?.syscalls, Arch::NATIVE)?))
        };
        let ruleset = self
            .host
            .landlock_abi
            .filter(|_| self.lifted.keeps(Layer::ProxyLandlock))
            .map(ruleset)
            .transpose()?;
        let most_descriptors = self.host.hard_limit(Resource::RLIMIT_NOFILE);
        let mut restrictions = vec![
            Restriction::Limit(libc::RLIMIT_NOFILE as _, [most_descriptors; 2]),
            Restriction::Capabilities(Vec::new()),
            Restriction::NoNewPrivileges,
        ];
        restrictions.extend(ruleset.as_ref().map(|_| Restriction::Landlock));
        if self.lifted.keeps(Layer::ProxySeccomp) {
            restrictions
                .push(Restriction::Filter { bpf: FILTER.get_or_init(compile).clone()?, has_listener: false });
        }
        // It is sent each secret once it is confined, and need not know where they are kept.
        let mut egress = self.policy.egress.clone();
        egress
            .credentials
            .values_mut()
            .for_each(|credential| credential.secret = Secret::Variable(String::new()));
        Ok(ProxySpec {
            egress,
            checks: CHECKS.into_iter().filter(|check| self.lifted.keeps(*check)).collect(),
            most_connections: self.run.limits[Limit::Connections],
            most_traffic: self.run.limits[Limit::Traffic],
            user: User {
                ids: self.outer_user,
                drops_groups: self.host.is_root,
                passes_modes: false,
                is_dumpable: false,
            },
            ruleset,
            restrictions,
        })
    }
}

fn ruleset(abi: u32) -> Result<Ruleset> {
    let mut ruleset = closed_ruleset(abi);
    // Whom it may dial is decided by name, which Landlock cannot do.
    ruleset.network &= AccessNet::BindTcp as u64;
    for path in READABLE.split(' ').filter_map(|path| Path::new(path).canonicalize().ok()) {
        ruleset.rules.push((c_string(path)?, AccessFs::ReadFile as u64));
    }
    Ok(ruleset)
}
