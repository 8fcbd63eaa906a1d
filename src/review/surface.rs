//! Which kernel surfaces a policy leaves reachable, and by which line.

use super::Subject;
use qharden_policy::error::Result;
use qharden_policy::profile::surfaces::{SURFACES, Surface};
use qharden_policy::semantics::calls::{reaching, within, witness};
use qharden_policy::semantics::sets::Sets;
use qharden_policy::span::Span;
use qharden_policy::tables::Arch;

pub(crate) struct Opening {
    /// Whether every call of the surface gets through.
    pub(crate) is_whole: bool,
    /// One that does.
    pub(crate) call: String,
    pub(crate) place: Option<Span>,
}

/// For each surface, in the table's order.
pub(crate) fn openings(subject: &Subject) -> Result<Vec<Option<Opening>>> {
    Sets::with(|sets| SURFACES.iter().map(|surface| opening(sets, subject, surface)).collect())
}

pub(super) fn opening(sets: &Sets, subject: &Subject, surface: &Surface) -> Option<Opening> {
    let open = reaching(sets, subject.rules(), surface);
    let is_open = |syscall: &str| {
        Arch::NATIVE.number(syscall).is_none()
            || open.iter().any(|(name, calls)| *name == syscall && *calls == within(sets, surface, syscall))
    };
    // The table's first call is the most telling.
    let (syscall, calls) =
        *surface.parts.iter().find_map(|part| open.iter().find(|(name, _)| *name == part.syscall))?;
    Some(Opening {
        is_whole: surface.parts.iter().all(|part| is_open(part.syscall)),
        call: witness(sets, syscall, calls)?.text,
        place: subject.naming(surface).or(subject.line(sets, syscall, true, calls)).cloned(),
    })
}
