//! Sorts rows that may not fit in memory, with the engine's encrypted spills.

use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::StreamExt;
use tokio::sync::mpsc;

use super::Runner;
use crate::Result;
use crate::error::{engine_errors, lock};

const MEMORY_BYTES: usize = 256 << 20;

#[derive(Debug)]
struct Incoming(SchemaRef, Mutex<Option<mpsc::Receiver<RecordBatch>>>);

impl PartitionStream for Incoming {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut receiver = lock(&self.1).take();
        let batches = futures::stream::poll_fn(move |context| {
            receiver.as_mut().map_or(None.into(), |receiver| receiver.poll_recv(context))
        });
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.0), batches.map(Ok)))
    }
}

impl Runner {
    /// It blocks, and so does reading the result.
    pub fn sorted<'a>(
        &'a self,
        schema: &SchemaRef,
        column: &str,
        batches: &mut dyn Iterator<Item = Result<RecordBatch>>,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<'a>> {
        let (sender, receiver) = mpsc::channel(2);
        let start = || {
            let incoming = Arc::new(Incoming(Arc::clone(schema), Mutex::new(Some(receiver))));
            let input = StreamingTableExec::try_new(Arc::clone(schema), vec![incoming], None, [], false, None)?;
            let memory = Arc::new(GreedyMemoryPool::new(MEMORY_BYTES));
            let environment =
                RuntimeEnvBuilder::from_runtime_env(&self.environment).with_memory_pool(memory).build_arc()?;
            let sort = SortExec::new([PhysicalSortExpr::new_default(col(column, schema)?)].into(), Arc::new(input));
            sort.execute(0, Arc::new(TaskContext::default().with_runtime(environment)))
        };
        let failed = |error| engine_errors::while_running(&error, true);
        let first = self.spawn(start().map_err(failed)?.into_future());
        for batch in batches {
            // The sort has failed, and will say why.
            if self.block_on(sender.send(batch?)).is_err() {
                break;
            }
        }
        drop(sender);
        let (first, mut rest) = self.block_on(first).map_err(std::io::Error::other)?;
        Ok(first
            .into_iter()
            .chain(std::iter::from_fn(move || self.block_on(rest.next())))
            .map(move |batch| batch.map_err(failed)))
    }
}
