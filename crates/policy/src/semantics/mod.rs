//! What a policy allows, as sets that can be compared exactly.

mod breadth;
pub mod calls;
pub mod compare;
pub mod paths;
pub mod sets;
