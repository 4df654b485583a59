//! The barrier: a table provider whose scan is a leaf of the plan.
//!
//! A view would be no barrier, since the engine merges and reorders filters, and a user's expression would
//! then run on hidden rows. Here the row filter runs inside the leaf, where no rule can reach. Of a user's
//! filters, only those that cannot fail come in, as a `sieve`.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use cloakroom_tokens::ColumnPlan;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;

use super::barrier_exec::BarrierExec;
use super::reader::Reader;
use super::row_filter::RowFilter;
use super::row_rules::SystemColumn;
use super::sieve::{self, Sieve};
use crate::caller::Caller;
use crate::catalog::Table;
use crate::sql::Part;
use crate::sql::guard::Marks;
use crate::{Error, Fault};

/// One column that leaves the barrier.
pub struct Output {
    pub field: Field,
    pub supply: Supply,
    pub marks: Marks,
    /// Whether the caller is shown its values, clear or masked.
    pub is_revealed: bool,
    pub is_forbidden: bool,
}

pub enum Supply {
    /// One of the table's columns, as stored. It is NULL on the rows that fail any of `limits`.
    Stored {
        column: usize,
        limits: Vec<RowFilter>,
    },
    /// The days by which a `shift` mask moves each row, where the column tells whose row it is.
    ShiftOffsets {
        column: usize,
        days: NonZeroU32,
    },
    System(SystemColumn),
    /// The row's file and its number there, which no user may see.
    RowId,
}

#[derive(Clone)]
pub struct Barrier {
    policy: Arc<Policy>,
    schema: SchemaRef,
    part: Option<Part>,
}

/// What the barrier lets through.
pub struct Policy {
    pub table: Arc<Table>,
    pub caller: Arc<Caller>,
    pub plan: ColumnPlan,
    /// A row passes all of these,
    pub filters: Vec<RowFilter>,
    /// and each of these holds one of the roles in its `_acl`.
    pub acl_holders: Vec<Arc<Caller>>,
    pub hides_rows: bool,
    pub outputs: Vec<Output>,
}

impl Output {
    pub fn extra(field: Field, supply: Supply) -> Self {
        Self { field, supply, marks: Marks::new(), is_revealed: false, is_forbidden: false }
    }

    /// Whether the caller sees it exactly as it is stored, so that its bounds tell nothing more. They leave out NaN,
    /// which the engine sorts above every number.
    pub fn has_open_bounds(&self) -> bool {
        self.marks.is_empty() && matches!(self.supply, Supply::Stored { .. }) && !self.field.data_type().is_floating()
    }

    /// The table's column that it needs.
    pub fn column(&self) -> Option<usize> {
        if let Supply::Stored { column, .. } | Supply::ShiftOffsets { column, .. } = self.supply {
            Some(column)
        } else {
            None
        }
    }
}

impl Barrier {
    pub fn new(policy: Policy, part: Option<&Part>) -> Self {
        let schema =
            Arc::new(Schema::new(policy.outputs.iter().map(|output| output.field.clone()).collect::<Vec<_>>()));
        Self { policy: Arc::new(policy), schema, part: part.cloned() }
    }

    pub fn outputs(&self) -> &[Output] {
        &self.policy.outputs
    }

    pub fn forbids(&self, projection: Option<&Vec<usize>>) -> bool {
        self.outputs()
            .iter()
            .enumerate()
            .any(|(at, output)| output.is_forbidden && projection.is_none_or(|picked| picked.contains(&at)))
    }
}

#[async_trait]
impl TableProvider for Barrier {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> common::Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match sieve::admits(filter, self.outputs()) {
            true => TableProviderFilterPushDown::Inexact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> common::Result<Arc<dyn ExecutionPlan>> {
        let Policy { table, caller, outputs, .. } = &*self.policy;
        if self.forbids(projection) {
            return Err(Error::Denied(format!("a view needs a column that {} may not select", caller.name)).into());
        }
        let opened = tokio::task::block_in_place(|| caller.services().tables.open(table, &caller.state));
        let opened = opened.map_err(|error| self.policy.explain(error))?;
        let picked = projection.cloned().unwrap_or_else(|| (0..outputs.len()).collect());
        self.policy.note_reading(&picked);
        let reader = Reader::new(Arc::clone(&self.policy), opened, picked)?;
        let sieve = Sieve::new(&reader, filters, session)?;
        Ok(Arc::new(BarrierExec::new(reader, sieve, self.part.as_ref(), session.config().target_partitions())?))
    }
}

impl Policy {
    fn note_reading(&self, picked: &[usize]) {
        self.caller.request.activity.note(|record| {
            record.tables.insert(self.table.name.clone());
            for output in picked.iter().map(|&at| &self.outputs[at]) {
                let name = match output.supply {
                    Supply::Stored { column, .. } => self.table.layout.schema.field(column).name(),
                    Supply::System(column) => column.name(),
                    Supply::ShiftOffsets { .. } | Supply::RowId => continue,
                };
                let name = format!("{}.{name}", self.table.name);
                record.revealed.extend(output.is_revealed.then(|| name.clone()));
                record.columns.insert(name);
            }
        });
    }

    /// Paths, line numbers and the names of hidden columns are for the operator alone.
    pub fn explain(&self, error: Error) -> Error {
        self.caller.services().tables.forget(&self.table);
        match error {
            Error::Denied(_) => error,
            _ if self.caller.access.operate().is_some() => error.at(format!("the table {}", self.table.name)),
            _ => Fault::Unavailable.error(format!(
                "the table {} cannot be read: a file is missing or damaged, or does not fit the table. The operator \
                 gets the details from the same query",
                self.table.name
            )),
        }
    }
}

impl fmt::Debug for Barrier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Barrier: {}", self.policy.table.name)
    }
}
