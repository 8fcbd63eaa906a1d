//! The separate things that a plan enforces, so that `verify` can leave one out for a control.

use crate::Access;
use crate::limits::{Limit, Limits};
use nix::sched::CloneFlags;
use std::collections::BTreeSet;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub enum Layer {
    /// That what is not granted is not mounted.
    PrivateRoot,
    /// Read-only and noexec.
    MountFlags,
    Landlock,
    Seccomp,
    AbiGuard,
    UserNamespace,
    PidNamespace,
    MountNamespace,
    NetworkNamespace,
    IpcNamespace,
    UtsNamespace,
    CgroupNamespace,
    Descriptors,
    Environment,
    Session,
    RootDrop,
    Capabilities,
    NoNewPrivileges,
    /// The proxy's refusal of a host that is not allowed.
    Allowlist,
    /// Its refusal of a private address behind an allowed name.
    AddressCheck,
    /// Its demand that a tunnel name the host that it leads to.
    NameCheck,
    /// A credential's methods and paths.
    CredentialScope,
    /// The masking of a secret that an upstream sends back.
    Scrubbing,
    /// What confines the proxy itself.
    ProxyLandlock,
    ProxySeccomp,
    Limit(Limit),
}

const NAMESPACES: [(Layer, CloneFlags); 7] = [
    (Layer::UserNamespace, CloneFlags::CLONE_NEWUSER),
    (Layer::PidNamespace, CloneFlags::CLONE_NEWPID),
    (Layer::MountNamespace, CloneFlags::CLONE_NEWNS),
    (Layer::NetworkNamespace, CloneFlags::CLONE_NEWNET),
    (Layer::IpcNamespace, CloneFlags::CLONE_NEWIPC),
    (Layer::UtsNamespace, CloneFlags::CLONE_NEWUTS),
    (Layer::CgroupNamespace, CloneFlags::CLONE_NEWCGROUP),
];

impl Layer {
    pub fn name(self) -> &'static str {
        match self {
            Layer::PrivateRoot => "private-root",
            Layer::MountFlags => "mount-flags",
            Layer::Landlock => "landlock",
            Layer::Seccomp => "seccomp",
            Layer::AbiGuard => "abi-guard",
            Layer::UserNamespace => "user-namespace",
            Layer::PidNamespace => "pid-namespace",
            Layer::MountNamespace => "mount-namespace",
            Layer::NetworkNamespace => "network-namespace",
            Layer::IpcNamespace => "ipc-namespace",
            Layer::UtsNamespace => "uts-namespace",
            Layer::CgroupNamespace => "cgroup-namespace",
            Layer::Descriptors => "closed-descriptors",
            Layer::Environment => "fresh-environment",
            Layer::Session => "own-session",
            Layer::RootDrop => "root-drop",
            Layer::Capabilities => "no-capabilities",
            Layer::NoNewPrivileges => "no-new-privileges",
            Layer::Allowlist => "allowlist",
            Layer::AddressCheck => "address-check",
            Layer::NameCheck => "name-check",
            Layer::CredentialScope => "credential-scope",
            Layer::Scrubbing => "scrubbing",
            Layer::ProxyLandlock => "proxy-landlock",
            Layer::ProxySeccomp => "proxy-seccomp",
            Layer::Limit(limit) => limit.key(),
        }
    }

    /// For the mutation test, which exists only in debug builds.
    #[cfg(debug_assertions)]
    pub fn named(name: &str) -> Option<Self> {
        use Layer::*;
        let others = [
            MountFlags,
            Landlock,
            Seccomp,
            AbiGuard,
            Descriptors,
            Environment,
            Session,
            RootDrop,
            Capabilities,
            NoNewPrivileges,
            Allowlist,
            AddressCheck,
            NameCheck,
            CredentialScope,
            Scrubbing,
            ProxyLandlock,
            ProxySeccomp,
        ];
        let mut all = others
            .into_iter()
            .chain(NAMESPACES.map(|(layer, _)| layer))
            .chain(crate::limits::Limit::with_proxys().map(Limit));
        all.find(|layer| layer.name() == name)
    }
}

/// What a plan leaves out. Empty for everything but `verify`'s controls, which run only probes.
#[derive(Clone, Debug, Default)]
pub struct Lifted {
    pub layers: BTreeSet<Layer>,
    /// What lifting [`Layer::PrivateRoot`] mounts. Landlock gets no rule for these.
    pub exposed: Vec<(PathBuf, Access)>,
}

impl Lifted {
    pub fn keeps(&self, layer: Layer) -> bool {
        !self.layers.contains(&layer)
    }

    pub(super) fn namespaces(&self, all: CloneFlags) -> CloneFlags {
        NAMESPACES.iter().filter(|(layer, _)| !self.keeps(*layer)).fold(all, |kept, (_, flag)| kept - *flag)
    }

    /// A lifted ceiling moves out of a probe's reach, and still bounds it.
    pub(super) fn limits(&self, mut limits: Limits) -> Limits {
        for limit in Limit::with_proxys().filter(|limit| !self.keeps(Layer::Limit(*limit))) {
            let room = match limit {
                Limit::WallTime | Limit::CpuTime => 30_000,
                Limit::Processes | Limit::OpenFiles | Limit::Connections => 64,
                _ => 128 << 20,
            };
            limits.set(limit, limits[limit] * 3 + room);
        }
        limits
    }
}
