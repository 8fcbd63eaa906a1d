//! From the options to a policy for each language.

use crate::batch::profiles::Profiles;
use crate::cli::options::Overrides;
use crate::task::{Language, Whitespace};
use qharden_policy::Policy;
use qharden_policy::error::{Error, Result};
use qharden_policy::limits::Limit;
use qharden_policy::plan::egress::keep_out_of_sight;
use qharden_policy::plan::paths::View;
use qharden_policy::profile::builtin::Edition;
use qharden_policy::text::quoted;
use std::collections::btree_map::{BTreeMap, Entry};
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub(crate) struct Choices {
    /// The profile for its own language, or LANGUAGE=PROFILE; may be repeated [default: each language's built-in one]
    #[arg(short, long, value_name = "[LANGUAGE=]PROFILE")]
    pub(crate) profile: Vec<PathBuf>,
    /// Start Python tasks as forks of one interpreter, which has imported the profile's `preload`
    #[arg(long)]
    pub(crate) warm: bool,
    /// Also import this module once, for all tasks
    #[arg(long, value_name = "MODULE", value_delimiter = ',', requires = "warm")]
    preload: Vec<String>,
    /// How stdout is compared with `expected_stdout`
    #[arg(long, value_enum, default_value = "trim", ignore_case = true)]
    pub(crate) whitespace: Whitespace,
    /// Let a task's own `limits` go this high [default: no higher than the profile's]
    #[arg(long, value_name = "KEY=VALUE", help_heading = "Limits")]
    max: Vec<String>,
    #[command(flatten)]
    pub(crate) overrides: Overrides,
}

impl Choices {
    /// A profile that is named plainly is the only one: no task falls back on a looser built-in one beside it.
    pub(crate) fn profiles(&self, edition: Edition) -> Result<Profiles> {
        let (mut policies, mut for_the_rest, mut has_plain) = (BTreeMap::new(), None, false);
        let mut references = BTreeMap::new();
        for choice in &self.profile {
            let pair = choice.to_str().and_then(|text| text.split_once('=')).filter(|_| !choice.exists());
            let reference = pair.map_or(choice.as_path(), |(_, profile)| Path::new(profile));
            let policy = Policy::load_from(edition, reference)?;
            let named =
                pair.map(|(language, _)| Language::named(language)).transpose().map_err(Error::input)?;
            let language = named.or(policy.interpreter.as_deref().and_then(Language::run_by));
            has_plain |= pair.is_none();
            references.insert(language, reference);
            let earlier = match language {
                Some(language) => policies.insert(language, policy),
                None => for_the_rest.replace(policy),
            };
            if let Some(earlier) = earlier {
                let (first, language) =
                    (quoted(earlier.name()), language.map_or("every language", Language::name));
                return Err(Error::input(format!(
                    "{first} and {} are both for {language}; name one",
                    quoted(choice)
                )));
            }
        }
        for language in Language::ALL {
            match (policies.entry(language), &for_the_rest) {
                (Entry::Vacant(slot), Some(policy)) => drop(slot.insert(policy.clone())),
                (Entry::Vacant(slot), None) if !has_plain => {
                    slot.insert(Policy::load_from(edition, language.profile().as_ref())?);
                }
                _ => {}
            }
        }
        let interpreter = self.overrides.interpreter();
        let its_language = |path: &Path| Language::run_by(path).or(policies.keys().next().copied());
        let interpreted = interpreter.as_deref().and_then(its_language);
        if let Some(path) = interpreter
            .as_ref()
            .filter(|_| interpreted.is_some_and(|language| !policies.contains_key(&language)))
        {
            return Err(Error::input(format!(
                "no profile is for the language of the interpreter {}",
                quoted(path)
            )));
        }
        for (language, policy) in &mut policies {
            match interpreted == Some(*language) {
                true => self.overrides.apply(policy)?,
                false => self.overrides.apply_but_interpreter(policy)?,
            }
        }
        if let Some(policy) = policies.get_mut(&Language::Python) {
            self.preload
                .iter()
                .try_for_each(|module| policy.add_preload(module))
                .map_err(|cause| Error::input(format!("--preload: {cause}")))?;
        }
        for holder in policies.values().filter(|policy| !policy.egress.credentials.is_empty()) {
            for other in policies.values() {
                keep_out_of_sight(
                    &holder.egress,
                    other.image.as_deref(),
                    &View::of_those_present(other.grants.keys())?,
                )?;
            }
        }
        let most = |setting: &String| {
            let (key, value) = setting
                .split_once('=')
                .ok_or_else(|| format!("{} is not KEY=VALUE, such as memory=2GiB", quoted(setting)))?;
            let limit = Limit::keyed(key.trim())?;
            Ok((limit, limit.parse(value)?))
        };
        let allowed: BTreeMap<Limit, u64> = self
            .max
            .iter()
            .map(most)
            .collect::<Result<_, String>>()
            .map_err(|cause| Error::input(format!("--max: {cause}")))?;
        let mut refused = BTreeMap::new();
        // Nothing runs under an earlier edition.
        for (language, policy) in policies.iter().filter(|_| matches!(edition, Edition::Current)) {
            let (named, mut most) =
                (references.get(&Some(*language)).or(references.get(&None)), policy.clone());
            allowed.iter().for_each(|(limit, value)| most.limits.raise(*limit, *value));
            match self
                .overrides
                .baselines
                .admit(&most, Some(named.copied().unwrap_or(language.profile().as_ref())))
            {
                // No task may come to need the profile of a language that nobody has named.
                Err(excess)
                    if named.is_none() && (*language != Language::Python || !references.is_empty()) =>
                {
                    refused.insert(*language, excess.to_string());
                }
                admitted => admitted?,
            }
        }
        Ok(Profiles::new(policies, allowed, self.whitespace).refusing(refused))
    }
}
