//! What a policy allows, as sets that can be compared exactly.

mod breadth;
pub(crate) mod calls;
pub(crate) mod compare;
pub(crate) mod paths;
pub(crate) mod sets;
