//! `--baseline` and `QHARDEN_BASELINE`.

use crate::review::baseline::Baseline;
use qharden_policy::Policy;
use qharden_policy::error::{Error, Result};
use qharden_policy::profile::outline::Outline;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

#[derive(Debug, Default, clap::Args)]
pub(super) struct Baselines {
    /// Refuse whatever allows more than this profile. One in $QHARDEN_BASELINE holds as well
    #[arg(long = "baseline", value_name = "FILE")]
    named: Vec<PathBuf>,
    #[arg(skip)]
    loaded: OnceLock<Result<Vec<Baseline>>>,
}

impl Baselines {
    /// All of them hold, so that an option cannot undo what the environment has set.
    pub(super) fn all(&self) -> Result<&[Baseline]> {
        let load = || {
            let inherited =
                std::env::var_os("QHARDEN_BASELINE").filter(|path| !path.is_empty()).map(PathBuf::from);
            let inherited = inherited.filter(|path| !self.named.contains(path));
            inherited.iter().chain(&self.named).map(|reference| Baseline::load(reference)).collect()
        };
        self.loaded.get_or_init(load).as_deref().map_err(Error::clone)
    }

    /// `profile` is what `policy` was loaded from.
    pub(super) fn admit(&self, policy: &Policy, profile: Option<&Path>) -> Result<()> {
        self.all()?.iter().try_for_each(|baseline| baseline.admit(policy, || Outline::load(profile?).ok()))
    }
}
