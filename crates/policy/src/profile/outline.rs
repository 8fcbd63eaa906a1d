//! Every entry of a profile and its ancestors, with its place. A [`Policy`] keeps only what they come to.

use super::file::Text;
use super::resolve::{chain, fold, host_path};
use super::rules::{self, Joining, RuleSet};
use super::source::Source;
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::span::Span;
use crate::syscalls::{Rule, Syscalls};
use crate::{Grant, Policy};
use std::collections::BTreeMap;

/// One rule for one syscall. The members of a group share the place where it is named.
pub struct Clause {
    pub syscall: &'static str,
    pub rule: Rule,
    pub place: Span,
    /// 0 in the first ancestor.
    pub generation: usize,
    pub is_built_in: bool,
    pub joining: Joining,
}

pub struct Outline {
    pub policy: Policy,
    pub clauses: Vec<Clause>,
    pub grants: Vec<(Grant, Span)>,
    pub execute_scratch: Option<Span>,
    pub loopback: Option<Span>,
    pub hosts: Vec<(Endpoint, Span)>,
    pub credentials: BTreeMap<String, Span>,
    pub image: Option<Span>,
    /// The ids under the profile's own `[check.accept]`, each of which ought to match something.
    pub accepted: Vec<(String, Span)>,
    /// The files that it extends.
    pub ancestors: Vec<std::path::PathBuf>,
}

impl Outline {
    pub fn of(leaf: Source) -> Result<Self> {
        let chain = chain(leaf, super::builtin::Edition::Current)?;
        let (clauses, grants, execute_scratch, loopback, hosts, credentials, image) = Default::default();
        let ancestors = chain[1..].iter().filter_map(|(source, _)| source.file.clone()).collect();
        let (start, ids) = (chain[0].0.start(), chain[0].1.check.accept.keys());
        let accepted = ids.map(|id| (id.get_ref().clone(), start.at(id.span()))).collect();
        let mut outline = Self {
            policy: fold(&chain)?,
            clauses,
            grants,
            execute_scratch,
            loopback,
            hosts,
            credentials,
            image,
            accepted,
            ancestors,
        };
        for (generation, (source, profile)) in chain.iter().rev().enumerate() {
            let (start, is_leaf) = (source.start(), generation + 1 == chain.len());
            let is_built_in = source.file.is_none() && !is_leaf;
            rules::each_rule(source, &profile.syscalls, |entry, (syscall, rule), joining| {
                let place = start.at(entry.span());
                outline.clauses.push(Clause { syscall, rule, place, generation, is_built_in, joining });
            })?;
            for (entries, access, if_present) in profile.filesystem.lists() {
                for entry in entries {
                    let grant = Grant { path: host_path(source, entry)?, access, if_present };
                    outline.grants.push((grant, start.at(entry.span())));
                }
            }
            let host =
                |entry: &Text| Some((Endpoint::pattern(entry.get_ref()).ok()?, start.at(entry.span())));
            outline.hosts.extend(profile.network.allow.iter().filter_map(host));
            outline.credentials.extend(
                profile.credentials.keys().map(|name| (name.get_ref().clone(), start.at(name.span()))),
            );
            outline.image =
                profile.filesystem.root.as_ref().map(|path| start.at(path.span())).or(outline.image);
            let place = |key: &Option<toml::Spanned<bool>>| key.as_ref().map(|value| start.at(value.span()));
            outline.execute_scratch = place(&profile.filesystem.execute_scratch).or(outline.execute_scratch);
            outline.loopback = place(&profile.network.loopback).or(outline.loopback);
        }
        Ok(outline)
    }

    /// The clauses of one syscall, without the list entries that a later rule has narrowed away.
    pub fn in_force(&self, syscall: &str) -> impl Iterator<Item = &Clause> {
        let own = Vec::from_iter(self.clauses.iter().filter(|clause| clause.syscall == syscall));
        let narrowed = own.iter().rposition(|clause| clause.joining == Joining::Narrowing).unwrap_or(0);
        let own = own.into_iter().enumerate();
        own.filter(move |(at, clause)| *at >= narrowed || clause.joining != Joining::Listed)
            .map(|(_, clause)| clause)
    }

    /// What the policy's rules would be with only these clauses.
    pub fn with_only<'a>(&self, clauses: impl IntoIterator<Item = &'a Clause>) -> Syscalls {
        let mut set = RuleSet::default();
        clauses
            .into_iter()
            .for_each(|clause| set.join((clause.syscall, clause.rule.clone()), clause.joining));
        Syscalls { rules: set.finish().rules, ..*self.policy.syscalls }
    }
}
