//! The probes that follow from what one profile says.

pub(super) mod filter;
pub(super) mod paths;
pub(super) mod usable;
