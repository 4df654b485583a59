//! Where the engine would give a wrong answer, these give the right one, or refuse.

pub mod in_lists;
pub mod in_subqueries;
pub mod literals;
pub mod padded_rows;
pub mod unsound;
