//! A token is not its value. The guard follows every protected column through a query's plan, and refuses
//! the uses of a token that would give a plausible wrong answer: ranges, arithmetic, functions, casts, and
//! comparisons with anything but the same element.
//!
//! It also makes columns of one element comparable, whatever the caller sees of each, by comparing their
//! tokens. A clear side is tokenized again. A masked side carries its token along in a hidden *twin* column.

mod compare;
mod expressions;
mod marks;
mod plans;

use datafusion::common::Result;
use datafusion::logical_expr::LogicalPlan;
use marks::Scope;
pub use marks::{Mark, Marks, Seen};

use super::Caller;

/// `plan` must come straight from the SQL planner, before casts are added.
pub fn check(plan: LogicalPlan, caller: &Caller) -> Result<LogicalPlan> {
    Ok(Guard { caller, outer: Vec::new(), recursive: Vec::new() }.visible(plan)?.0)
}

struct Guard<'a> {
    caller: &'a Caller,
    /// What the enclosing queries offer to a subquery, innermost last.
    outer: Vec<Scope>,
    /// The columns of each recursive query that is being checked, by name.
    recursive: Vec<(String, Vec<Marks>)>,
}
