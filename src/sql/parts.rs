//! Divides a plain scan into parts, which any gateway can run apart and which together give each row once.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use chrono::{DateTime, Utc};
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, LogicalPlan};
use serde::{Deserialize, Serialize};

use super::Statement;
use super::query::{Planned, QueryOptions, Resolved};
use super::source::Source;
use super::text::statement::Kind;
use super::view::TableView;
use crate::caller::Caller;
use crate::catalog::{Storage, Table};
use crate::tables::Opened;
use crate::{Error, Result};

/// Enough to keep a few readers busy. It is also the number under a row filter, where the table's size must not show.
const USUAL_PARTS: usize = 8;
/// Each part is planned anew, in a time that grows with the square of its columns.
const MANY_COLUMNS: usize = 250;
const PART_BYTES: u64 = 256 << 20;
const MOST_PARTS: usize = 10_000;
/// Each ticket repeats the statement, and gRPC clients take a few MiB in one message.
const ALL_TICKETS_BYTES: usize = 8 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    /// Fixed in width, so that a ticket's length tells nothing of the table.
    version: String,
    view: String,
    files: String,
    /// In microseconds since 1970.
    planned_at: i64,
    index: usize,
    of: usize,
}

/// The result's columns, and the parts of a plain scan. Any other statement has none.
pub async fn divide(
    statement: &Statement,
    caller: Arc<Caller>,
    options: &QueryOptions,
    until: i64,
) -> Result<(Option<SchemaRef>, Vec<Part>)> {
    let Kind::Query(query) = &statement.kind else {
        return Ok((super::describe(statement, caller, options).await?, Vec::new()));
    };
    let resolved = Resolved::new(query, Arc::clone(&caller), options)?;
    let _holds = resolved.hold().await?;
    let affordable = ALL_TICKETS_BYTES / (statement.text().len() + 512);
    let plan = async move {
        let planned = resolved.plan()?;
        let mut parts = Vec::new();
        if let ([(_, Source::Table(view))], true) =
            (&resolved.sources[..], is_plain(&planned) && affordable >= USUAL_PARTS)
        {
            // A failure is left to the one ticket, whose error is fit for the user.
            let opened = tokio::task::block_in_place(|| {
                resolved.caller.services().tables.open(&view.table, &resolved.caller.state)
            });
            let least = if planned.guarded.marks.len() > MANY_COLUMNS { 2 } else { USUAL_PARTS };
            parts.extend(
                opened.iter().flat_map(|opened| Part::all(view, opened, least..=affordable, resolved.caller.now)),
            );
        }
        Ok((resolved.schema(&planned)?, parts, resolved.sources.first().map(|(_, source)| Arc::clone(source.table()))))
    };
    let (schema, parts, table) = caller.request.runner.finish(plan).await?;
    if let Some(table) = table.filter(|_| !parts.is_empty()) {
        caller.services().tables.hold_for_tickets(&table, until).await?;
    }
    Ok((Some(schema), parts))
}

/// Whether each row of the result depends on one row of one table, and on nothing else. Each part would spend the
/// quota of a lookup again.
fn is_plain(planned: &Planned) -> bool {
    let is_foreign = |expr: &Expr| {
        Ok((expr.is_volatile_node() && !super::functions::is_show(expr))
            || matches!(expr, Expr::Exists(_) | Expr::InSubquery(_) | Expr::ScalarSubquery(_) | Expr::SetComparison(_)))
    };
    let spoils = |node: &LogicalPlan| {
        Ok(match node {
            LogicalPlan::TableScan(scan) => {
                !datafusion::datasource::source_as_provider(&scan.source)?.is::<super::scan::barrier::Barrier>()
            }
            LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
                node.expressions().iter().any(|expr| expr.exists(is_foreign).unwrap_or(true))
            }
            _ => true,
        })
    };
    planned.guarded.lookups.is_empty() && !planned.guarded.plan.exists(spoils).unwrap_or(true)
}

impl Part {
    fn all(view: &TableView, opened: &Opened, counts: RangeInclusive<usize>, now: DateTime<Utc>) -> Vec<Self> {
        let splits = opened.dataset.splits();
        let bytes: u64 = splits.clone().map(|(_, split)| split.bytes.end.saturating_sub(split.bytes.start)).sum();
        let by_size = (bytes.div_ceil(PART_BYTES) as usize).clamp(*counts.start(), MOST_PARTS.min(*counts.end()));
        let of = match view.table.storage {
            Storage::Audit => 0,
            _ if view.hides_rows() => USUAL_PARTS,
            _ => by_size.min(splits.count()).max(1),
        };
        let part = |index| Self {
            version: format!("{:020}", view.table.version),
            view: hex::encode(view.fingerprint),
            files: hex::encode(if matches!(view.table.storage, Storage::Attached(_)) { opened.stamp } else { [0; 32] }),
            planned_at: now.timestamp_micros(),
            index,
            of,
        };
        (0..of).map(part).collect()
    }

    pub(super) fn planned_at(&self) -> Option<DateTime<Utc>> {
        DateTime::from_timestamp_micros(self.planned_at)
    }

    /// Turns a view of the table as it is into one of this part's snapshot. Under another view, one column could
    /// hold clear values from some parts and tokens from others.
    pub(super) fn rewind(&self, view: &mut TableView) -> Result<()> {
        if self.view != hex::encode(view.fingerprint) {
            return Err(Error::Denied(format!(
                "what may be seen of {} changed after this read was planned; plan it again",
                view.table.name
            )));
        }
        if matches!(view.table.storage, Storage::Stored(_)) {
            let version = self.version.parse().ok();
            view.table = Arc::new(
                version.and_then(|version| view.table.at_version(version)).ok_or_else(|| changed(&view.table))?,
            );
        }
        Ok(())
    }

    /// Its own, by their numbers among all of the table's.
    pub(super) fn splits(&self, opened: &Opened, table: &Table) -> Result<Range<usize>> {
        if matches!(table.storage, Storage::Attached(_)) && self.files != hex::encode(opened.stamp) {
            return Err(changed(table));
        }
        let all = opened.dataset.splits().count();
        Ok(all * self.index / self.of..all * (self.index + 1) / self.of)
    }
}

fn changed(table: &Table) -> Error {
    crate::Fault::Conflict
        .error(format!("the files of {} changed after this read was planned; plan it again", table.name))
}
