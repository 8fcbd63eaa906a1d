//! From the options to a policy for each language.

use super::Args;
use crate::batch::profiles::Profiles;
use crate::error::{Error, Result};
use crate::policy::Policy;
use crate::policy::limits::Limit;
use crate::task::Language;
use crate::text::quoted;
use std::collections::BTreeMap;
use std::path::Path;

/// A profile that is named plainly is the only one: no task falls back on a looser built-in one beside it.
pub(super) fn profiles(args: &Args) -> Result<Profiles> {
    let (mut policies, mut has_plain) = (BTreeMap::new(), false);
    for choice in &args.profile {
        let pair = choice.to_str().and_then(|text| text.split_once('=')).filter(|_| !choice.exists());
        let (policy, languages) = match pair {
            Some((language, profile)) => {
                (Policy::load(profile)?, vec![Language::named(language).map_err(Error::input)?])
            }
            None => {
                let policy = Policy::load(choice)?;
                let language = policy.interpreter.as_deref().and_then(Language::run_by);
                (policy, language.map_or(Language::ALL.into(), |language| vec![language]))
            }
        };
        has_plain |= pair.is_none();
        policies.extend(languages.into_iter().map(|language| (language, policy.clone())));
    }
    for language in Language::ALL.into_iter().filter(|_| !has_plain) {
        if let std::collections::btree_map::Entry::Vacant(slot) = policies.entry(language) {
            slot.insert(Policy::load(language.profile())?);
        }
    }
    let interpreter = args.overrides.interpreter();
    let its_language = |path: &Path| Language::run_by(path).or(policies.keys().next().copied());
    let interpreted = interpreter.as_deref().and_then(its_language);
    if let Some(path) =
        interpreter.as_ref().filter(|_| interpreted.is_some_and(|language| !policies.contains_key(&language)))
    {
        return Err(Error::input(format!(
            "no profile is for the language of the interpreter {}",
            quoted(path)
        )));
    }
    for (language, policy) in &mut policies {
        match interpreted == Some(*language) {
            true => args.overrides.apply(policy)?,
            false => args.overrides.apply_but_interpreter(policy)?,
        }
    }
    let most = |setting: &String| {
        let (key, value) = setting
            .split_once('=')
            .ok_or_else(|| format!("{} is not KEY=VALUE, such as memory=2GiB", quoted(setting)))?;
        let limit = Limit::keyed(key.trim())?;
        Ok((limit, limit.parse(value)?))
    };
    let allowed = args
        .max
        .iter()
        .map(most)
        .collect::<Result<_, String>>()
        .map_err(|cause| Error::input(format!("--max: {cause}")))?;
    Ok(Profiles::new(policies, allowed, args.whitespace))
}
