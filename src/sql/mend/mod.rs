//! Where the engine would give a wrong answer, these give the right one, or refuse.

pub mod grouping_sets;
pub mod in_lists;
pub mod in_subqueries;
pub mod literals;
pub mod unsound;
