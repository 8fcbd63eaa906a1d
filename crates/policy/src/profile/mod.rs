//! Profiles: finding, parsing and resolving them, and writing them back.

pub mod arguments;
pub mod builtin;
mod credentials;
mod file;
pub mod outline;
mod resolve;
pub mod resolved;
pub mod rules;
pub mod schema;
pub mod secrets;
pub mod show;
pub mod source;
pub mod surfaces;
#[cfg(test)]
mod tests;

use crate::Policy;
use crate::error::{Error, Result};
use builtin::Edition;
use source::Source;
use std::path::Path;

/// The names of the profiles in the user's config folder.
pub fn user_profiles() -> Vec<String> {
    source::user_profiles()
}

/// The file behind `reference`, or `None` for a built-in profile.
pub fn file_of(reference: &Path) -> Option<std::path::PathBuf> {
    Source::find(reference, Path::new("")).ok()?.file
}

impl Policy {
    /// Loads a built-in profile, one named in the user's config folder, or a file.
    ///
    /// `profile` is a path if it holds a `/` or ends in `.toml`.
    pub fn load(profile: impl AsRef<Path>) -> Result<Policy> {
        Self::load_from(Edition::Current, profile.as_ref())
    }

    #[doc(hidden)]
    pub fn load_from(edition: Edition, profile: &Path) -> Result<Policy> {
        resolve::fold(&resolve::chain(Source::find(profile, Path::new("")).map_err(Error::input)?, edition)?)
    }

    /// Reads a profile from its text. Relative paths in it start at the current folder.
    pub fn from_toml(name: &str, text: &str) -> Result<Policy> {
        resolve::resolve(Source::embedded(name, text.to_owned()))
    }

    /// Reads a profile's text as if it were already saved as `path`, which must be absolute.
    #[doc(hidden)]
    pub fn from_draft(path: &Path, text: &str) -> Result<Policy> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let (label, file) = (path.display().to_string(), Some(path.to_owned()));
        resolve::resolve(Source { label, file, ..Source::embedded(&name, text.to_owned()) })
    }

    /// The resolved profile, with inheritance and groups expanded.
    pub fn to_toml(&self) -> String {
        show::to_toml(self)
    }
}
