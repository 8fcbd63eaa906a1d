//! Questions about a policy that take no run: what is wrong with it, how it differs from another, what it allows.

pub(crate) mod baseline;
pub(crate) mod diff;
pub(crate) mod lint;
pub(crate) mod query;
pub(crate) mod surface;

use crate::formats::{Foreign, Setting};
use qharden_policy::error::{Error, Result};
use qharden_policy::profile::outline::Outline;
use qharden_policy::profile::source::{Source, appearance};
use qharden_policy::profile::surfaces::Surface;
use qharden_policy::semantics::calls::{Answer, Rules};
use qharden_policy::semantics::sets::{Set, Sets};
use qharden_policy::span::Span;
use qharden_policy::syscalls::{Action, Condition};
use qharden_policy::text::quoted;
use std::path::Path;

/// What is under review.
pub(crate) enum Subject {
    Profile(Box<Outline>),
    Foreign(Foreign),
}

/// A rule for one syscall, in either kind of file.
struct Line<'a> {
    allows: bool,
    /// It only marks a refusal as harmless.
    is_quiet: bool,
    conditions: &'a [Condition],
    place: &'a Span,
}

impl Subject {
    /// A foreign file can hold several, one for each thread.
    pub(crate) fn all_in(source: Source, setting: &Setting) -> Result<Vec<Self>> {
        Ok(match appearance(&source.text) {
            Some("JSON") => Foreign::read(&source, setting)?.into_iter().map(Subject::Foreign).collect(),
            _ => vec![Subject::Profile(Outline::of(source)?.into())],
        })
    }

    pub(crate) fn load(reference: &Path, setting: &Setting) -> Result<Self> {
        let mut all = Self::all_in(Source::find(reference, Path::new("")).map_err(Error::input)?, setting)?;
        if all.len() > 1 {
            let threads = Vec::from_iter(all.iter().filter_map(Self::thread).map(quoted)).join(", ");
            return Err(Error::input(format!(
                "{} has the threads {threads}; choose one with --thread",
                quoted(reference)
            )));
        }
        Ok(all.remove(0))
    }

    fn thread(&self) -> Option<&str> {
        match self {
            Subject::Profile(_) => None,
            Subject::Foreign(foreign) => foreign.thread.as_deref(),
        }
    }

    pub(crate) fn outline(&self) -> Option<&Outline> {
        match self {
            Subject::Profile(outline) => Some(outline),
            Subject::Foreign(_) => None,
        }
    }

    fn rules(&self) -> &dyn Rules {
        match self {
            Subject::Profile(outline) => &*outline.policy.syscalls,
            Subject::Foreign(foreign) => foreign,
        }
    }

    /// The last line that allows, or that refuses, some of these calls.
    fn line(&self, sets: &Sets, syscall: &str, allows: bool, calls: Set) -> Option<&Span> {
        let lines = self.lines(syscall).into_iter().rev();
        let mut lines = lines.filter(|line| line.allows == allows && !line.is_quiet);
        lines.find(|line| !(sets.all_of(line.conditions) & calls).is_empty()).map(|line| line.place)
    }

    /// The entry of `kernel.allow` that names a surface.
    fn naming(&self, surface: &Surface) -> Option<&Span> {
        self.outline()?.keys.get(&format!("kernel.allow.{}", surface.name))
    }

    /// Those that count, in the order in which they are written.
    fn lines(&self, syscall: &str) -> Vec<Line<'_>> {
        match self {
            Subject::Profile(outline) => Vec::from_iter(outline.in_force(syscall).map(|clause| Line {
                allows: clause.rule.action == Action::Allow,
                is_quiet: clause.rule.action == Action::Quiet,
                conditions: &clause.rule.conditions,
                place: &clause.place,
            })),
            Subject::Foreign(foreign) => {
                Vec::from_iter(foreign.in_force(syscall).into_iter().map(|entry| Line {
                    allows: entry.answer >= Answer::Open,
                    is_quiet: false,
                    conditions: &entry.conditions,
                    place: &entry.place,
                }))
            }
        }
    }
}
