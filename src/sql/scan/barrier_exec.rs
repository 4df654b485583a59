//! The barrier in a running plan. Its threads take splits from one queue, and skip those that have nothing to give.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use cloakroom_formats::Split;
use datafusion::common::config::ConfigOptions;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{self, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::utils::reassign_expr_columns;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr, conjunction_opt};
use datafusion::physical_expr_common::physical_expr::snapshot_generation;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::filter_pushdown::{ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use futures::{FutureExt, StreamExt};

use super::barrier::Output;
use super::reader::Reader;
use super::sieve::Sieve;
use super::{pruning, statistics};
use crate::Result;
use crate::error::lock;
use crate::sql::Part;

#[derive(Clone)]
pub struct BarrierExec {
    reader: Arc<Reader>,
    sieve: Option<Arc<Sieve>>,
    splits: Arc<[Queued]>,
    /// What joins and top-n sorts above have found out so far about the rows that they need.
    dynamic_filter: Option<Arc<dyn PhysicalExpr>>,
    run: Arc<Run>,
    statistics: Arc<Statistics>,
    properties: Arc<PlanProperties>,
}

struct Queued {
    /// Among all of the table's splits.
    number: usize,
    file: usize,
    split: Split,
}

#[derive(Default)]
struct Run {
    splits_taken: AtomicUsize,
    /// The generation of the dynamic filter, and the splits that may pass it.
    pruned: Mutex<(u64, Option<Vec<bool>>)>,
}

impl BarrierExec {
    pub fn new(reader: Reader, sieve: Option<Sieve>, part: Option<&Part>, threads: usize) -> Result<Self> {
        let may_pass = sieve.as_ref().and_then(Sieve::splits_that_may_pass);
        let own = part.map_or(Ok(0..usize::MAX), |part| part.splits(&reader.opened, &reader.policy.table))?;
        let splits: Arc<[Queued]> = reader
            .opened
            .dataset
            .splits()
            .enumerate()
            .filter(|(number, _)| own.contains(number) && may_pass.as_ref().is_none_or(|may_pass| may_pass[*number]))
            .map(|(number, (file, split))| Queued { number, file, split: split.clone() })
            .collect();
        // How far tokens prune tells about the tokens, so then the plan must not depend on it.
        let counted: Vec<&Split> = match sieve.as_ref().is_some_and(|sieve| sieve.tests_tokens) {
            true => reader.opened.dataset.splits().map(|(_, split)| split).collect(),
            false => splits.iter().map(|queued| &queued.split).collect(),
        };
        let rows = counted
            .iter()
            .map(|split| split.rows)
            .sum::<Option<u64>>()
            .map_or(Precision::Absent, |rows| Precision::Exact(rows as usize));
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::clone(&reader.schema)),
            Partitioning::UnknownPartitioning(if reader.policy.hides_rows {
                threads
            } else {
                threads.min(counted.len()).max(1)
            }),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Ok(Self {
            statistics: Arc::new(statistics::of_scan(&reader, if sieve.is_some() { rows.to_inexact() } else { rows })),
            reader: Arc::new(reader),
            sieve: sieve.map(Arc::new),
            splits,
            dynamic_filter: None,
            run: Arc::default(),
            properties: Arc::new(properties),
        })
    }

    /// Whether which splits are skipped could tell of hidden rows, or of tokens. The sieve then takes out every row
    /// that fails it, so that the counts in EXPLAIN ANALYZE are the same either way.
    fn hides_pruning(&self) -> bool {
        self.reader.policy.hides_rows || self.sieve.as_ref().is_some_and(|sieve| sieve.tests_tokens)
    }

    fn may_pass_dynamic_filter(&self, queued: &Queued) -> bool {
        let Some(filter) = &self.dynamic_filter else { return true };
        let (generation, mut pruned) = (snapshot_generation(filter), lock(&self.run.pruned));
        if pruned.0 != generation {
            *pruned =
                (generation, pruning::splits_that_may_pass(&self.reader, Arc::clone(filter), &Output::has_open_bounds));
        }
        pruned.1.as_ref().is_none_or(|may_pass| may_pass[queued.number])
    }

    /// A split that is skipped gives one `None`, so that the thread can turn to other work between any two.
    fn batches(self) -> impl Iterator<Item = Option<Result<RecordBatch>>> + Send {
        let sieve = self.sieve.clone().filter(|_| self.hides_pruning());
        let splits = std::iter::from_fn(move || {
            let queued = self.splits.get(self.run.splits_taken.fetch_add(1, Ordering::Relaxed))?;
            let is_needed = self.may_pass_dynamic_filter(queued)
                && !self.sieve.as_ref().is_some_and(|sieve| sieve.rules_out(queued.file, &queued.split));
            let batches = is_needed.then(|| Arc::clone(&self.reader).read(queued.file, &queued.split));
            Some(batches.into_iter().flatten().map(Some).chain((!is_needed).then_some(None)))
        });
        splits.flatten().map(move |batch| {
            let batch = batch?.and_then(|batch| sieve.as_ref().map_or(Ok(batch.clone()), |sieve| sieve.apply(&batch)));
            // An empty batch would tell of hidden rows, through the counts in EXPLAIN ANALYZE.
            Some(batch).filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0))
        })
    }
}

impl ExecutionPlan for BarrierExec {
    fn name(&self) -> &str {
        "BarrierExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> common::Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    /// A recursive query runs it again and again.
    fn reset_state(self: Arc<Self>) -> common::Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { run: Arc::default(), dynamic_filter: None, ..Self::clone(&self) }))
    }

    /// A join computes its dynamic filter only if it finds it here.
    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> common::Result<TreeNodeRecursion>,
    ) -> common::Result<TreeNodeRecursion> {
        self.dynamic_filter.as_ref().map_or(Ok(TreeNodeRecursion::Continue), visit)
    }

    /// Dynamic filters come in the late phase. They only prune, so whoever made them must still apply them.
    fn handle_child_pushdown_result(
        &self,
        phase: FilterPushdownPhase,
        offered: ChildPushdownResult,
        _: &ConfigOptions,
    ) -> common::Result<FilterPushdownPropagation<Arc<dyn ExecutionPlan>>> {
        let is_wanted = phase == FilterPushdownPhase::Post && !self.hides_pruning() && self.splits.len() > 1;
        let filters = offered.parent_filters.iter().filter(|_| is_wanted);
        let filters =
            filters.filter_map(|offer| reassign_expr_columns(Arc::clone(&offer.filter), &self.reader.schema).ok());
        let dynamic_filter = conjunction_opt(filters.chain(self.dynamic_filter.clone()));
        Ok(FilterPushdownPropagation::all_unsupported(offered)
            .with_updated_node(Arc::new(Self { dynamic_filter, ..self.clone() })))
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> common::Result<SendableRecordBatchStream> {
        // Reading never waits, so without this a long scan would keep its thread from every other query.
        let batches = futures::stream::iter(self.clone().batches())
            .filter_map(|batch| tokio::task::yield_now().map(|()| batch.map(|batch| Ok(batch?))));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn partition_statistics(&self, partition: Option<usize>) -> common::Result<Arc<Statistics>> {
        Ok(partition
            .map_or_else(|| Arc::clone(&self.statistics), |_| Arc::new(Statistics::new_unknown(&self.schema()))))
    }
}

impl DisplayAs for BarrierExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl fmt::Debug for BarrierExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "BarrierExec: {}", self.reader.policy.table.name)?;
        if self.hides_pruning() && self.reader.policy.caller.access.operate().is_none() {
            return Ok(());
        }
        write!(f, ", splits={}/{}", self.splits.len(), self.reader.opened.dataset.splits().count())
    }
}
