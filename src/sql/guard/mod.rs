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

use std::sync::Arc;

use datafusion::common::{Column, Result};
use datafusion::logical_expr::LogicalPlan;
use marks::Scope;
pub use marks::{Mark, Marks, Seen};

use crate::caller::Caller;

pub struct Guarded {
    pub plan: LogicalPlan,
    /// For each column of the result.
    pub marks: Vec<Marks>,
    /// An element, and how many values `lookup` is given for it.
    pub lookups: Vec<(String, u64)>,
    pub detokenizes: bool,
}

/// `plan` must come straight from the SQL planner, before casts are added.
pub fn check(plan: LogicalPlan, caller: &Arc<Caller>) -> Result<Guarded> {
    let twin_ending = format!(" token {}", cloakroom_keys::random_id().map_err(crate::Error::from)?);
    let (outer, recursive, lookups, detokenizes) = Default::default();
    let mut guard = Guard { caller, twin_ending, outer, recursive, lookups, detokenizes };
    let (plan, marks) = guard.visible(plan)?;
    Ok(Guarded { plan, marks, lookups: guard.lookups, detokenizes: guard.detokenizes })
}

struct Guard<'a> {
    caller: &'a Arc<Caller>,
    lookups: Vec<(String, u64)>,
    detokenizes: bool,
    /// Random, so that a statement cannot name a twin.
    twin_ending: String,
    /// What the enclosing queries offer to a subquery, innermost last.
    outer: Vec<Scope>,
    /// The columns of each recursive query that is being checked, by name.
    recursive: Vec<(String, Vec<Marks>)>,
}

impl Guard<'_> {
    fn twin_of(&self, column: &Column) -> Column {
        Column::new(column.relation.clone(), column.name.clone() + &self.twin_ending)
    }
}
