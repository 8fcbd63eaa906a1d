//! What becomes of each setting of pip or npm: it is passed on, known to be harmless, or refused by name.

use qharden_policy::error::{Error, Result};
use qharden_policy::text::{printable, quoted};
use serde::Deserialize;
use serde_json::Value;

/// One that differs from the client's default. It may hold a password, so it has no `Debug`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Setting {
    pub(super) name: String,
    pub(super) value: Value,
    /// The items of one of pip's lists, with paths as paths.
    pub(super) words: Vec<String>,
    /// Where it was set.
    place: String,
    /// Whether the client has a setting of this name.
    pub(super) is_known: bool,
    /// Then the client ignores it.
    is_invalid: bool,
    /// Whether a `${VARIABLE}` went into its value.
    has_variable: bool,
}

/// Names, apart by spaces. A `*` at one end stands for any text.
pub(super) struct Names(&'static str);

impl Names {
    pub(super) fn has(&self, setting: &Setting) -> bool {
        let name = setting.name.as_str();
        self.0.split_whitespace().any(|known| match (known.strip_suffix('*'), known.strip_prefix('*')) {
            (Some(start), _) => name.starts_with(start),
            (_, Some(end)) => name.ends_with(end),
            _ => name == known,
        })
    }
}

pub(super) struct Rules {
    client: &'static str,
    /// Where packages come from, and how. These are passed on.
    access: Names,
    /// Which packages are installed. These are passed on, and a change calls for a new build.
    choice: Names,
    /// Like `choice`, but for the step that runs install scripts.
    pub(super) scripts: Names,
    /// They govern output, caches, other commands, or the place and form of the installation, which are qharden's.
    harmless: Names,
}

pub(super) const PIP: Rules = Rules {
    client: "pip",
    access: Names(
        "cert client-cert extra-index-url find-links index-url no-index retries timeout trusted-host",
    ),
    choice: Names(
        "all-releases build-constraint check-build-dependencies constraint force-reinstall ignore-installed
         ignore-requires-python no-binary no-build-isolation no-deps no-use-pep517 only-binary only-final pre
         prefer-binary require-hashes requirement upgrade upgrade-strategy uploaded-prior-to use-deprecated
         use-feature use-pep517",
    ),
    scripts: Names(""),
    harmless: Names(
        "break-system-packages cache-dir compile config-file debug disable-pip-version-check exists-action
         isolated log no-cache-dir no-clean no-color no-compile no-input no-proxy-env no-python-version-warning
         no-user no-warn-* prefix progress-bar quiet refresh-package require-virtualenv resume-retries root
         root-user-action src target user verbose",
    ),
};

pub(super) const NPM: Rules = Rules {
    client: "npm",
    access: Names(
        "//* *:registry ca cafile cert fetch-* key maxsockets offline omit-lockfile-registry-resolved registry
         replace-registry-host strict-ssl",
    ),
    choice: Names(
        "allow-directory allow-file allow-git allow-remote also before bin-links cpu dev engine-strict force
         global-style include install-strategy legacy-bundling legacy-peer-deps libc min-release-age
         min-release-age-exclude omit only optional os prefer-dedupe production strict-peer-deps tag",
    ),
    scripts: Names(
        "allow-scripts bin-links dangerously-allow-all-scripts ignore-scripts node-options rebuild-bundle
         script-shell strict-allow-scripts",
    ),
    harmless: Names(
        "access all allow-same-version allow-scripts-pin always-auth audit audit-level auth-type browser cache
         cache-* color commit-hooks depth description diff* editor email foreground-scripts format-package-lock
         fund git git-tag-version global-prefix globalconfig globalignorefile heading if-present include-workspace-root init*
         install-links json local-prefix lockfile-version loglevel logs-* long message node-gyp nodedir noproxy
         npm-version otp pack-destination package-lock parseable prefer-offline prefer-online prefix preid
         progress provenance* save* sbom-* scope search* shell shrinkwrap sign-git-* tag-version-prefix timing
         umask unicode update-notifier user-agent userconfig viewer workspaces-update yes",
    ),
};

impl Rules {
    /// Returns the settings to pass on. `notices` gets those that the client itself ignores.
    pub(super) fn sort(&self, settings: Vec<Setting>, notices: &mut Vec<String>) -> Result<Vec<Setting>> {
        let (mut passed, mut refused) = (Vec::new(), Vec::new());
        for setting in settings.into_iter().filter(|setting| !self.harmless.has(setting)) {
            let named = self.name(&setting);
            let is_wanted = self.access.has(&setting) || self.decides(&setting);
            match (is_wanted, setting.is_known) {
                _ if setting.is_invalid => {
                    notices.push(format!("{named} has an invalid value, and is ignored"))
                }
                (false, false) => {
                    notices.push(format!("{named} means nothing to an install, and is ignored"))
                }
                (false, true) => refused.push(format!("{named} cannot be applied to a build; unset it")),
                (true, false) => refused.push(format!(
                    "{named} is unknown to this interpreter's {}; name a newer --interpreter, or unset it",
                    self.client
                )),
                _ if self.scripts.has(&setting) && setting.has_variable && !setting.value.is_boolean() => {
                    refused
                        .push(format!("{named} would show install scripts a variable; write its value out"));
                }
                _ => passed.push(setting),
            }
        }
        if refused.is_empty() { Ok(passed) } else { Err(Error::input(refused.join(". "))) }
    }

    fn decides(&self, setting: &Setting) -> bool {
        self.choice.has(setting) || self.scripts.has(setting)
    }

    pub(super) fn is_for_download(&self, setting: &Setting) -> bool {
        self.access.has(setting) || self.choice.has(setting)
    }

    /// Those that decide what a build holds, as text for its digest.
    pub(super) fn deciding(&self, settings: &[Setting]) -> Vec<String> {
        let deciding = settings.iter().filter(|setting| self.decides(setting));
        let line =
            |setting: &Setting| format!("{} {}", setting.name, super::without_passwords(&setting.text()));
        let mut lines = Vec::from_iter(deciding.map(line));
        lines.sort();
        lines
    }

    fn name(&self, setting: &Setting) -> String {
        // A token on a line of its own would be taken for a name.
        let is_plain = |c: char| c.is_ascii_lowercase() || "-_.".contains(c);
        match setting.is_known && !setting.name.starts_with("//") || setting.name.chars().all(is_plain) {
            true => format!(
                "{}'s setting {}, from {},",
                self.client,
                quoted(&setting.name),
                printable(&setting.place)
            ),
            false => format!(
                "a setting of {} whose name may hold a secret, from {},",
                self.client,
                printable(&setting.place)
            ),
        }
    }
}

/// Whether this line of [`Rules::deciding`] is of a setting that builds had even when no digest covered settings.
pub(super) fn was_always_applied(line: &str) -> bool {
    ["legacy-peer-deps ", "omit ", "only-binary ", "pre ", "prefer-binary "]
        .iter()
        .any(|name| line.starts_with(name))
}

impl Setting {
    pub(super) fn text(&self) -> String {
        self.value.as_str().map_or_else(|| self.value.to_string(), str::to_owned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sorted(name: &str, is_known: bool) -> Result<usize> {
        let setting = Setting { name: name.to_owned(), is_known, ..Setting::default() };
        PIP.sort(vec![setting], &mut Vec::new()).map(|passed| passed.len())
    }

    #[test]
    fn a_setting_that_only_one_of_qharden_and_pip_knows_is_refused() {
        assert_eq!(sorted("uploaded-prior-to", true), Ok(1));
        assert!(sorted("uploaded-prior-to", false).unwrap_err().to_string().contains("newer --interpreter"));
        assert!(sorted("from-the-future", true).unwrap_err().to_string().contains("`from-the-future`"));
    }
}
