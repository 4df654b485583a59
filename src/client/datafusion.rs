//! The plugin for DataFusion: a gateway's tables and conversions, as one user may have them.

use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DataFusionError, Result, exec_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    TableProviderFilterPushDown, TableType, Volatility,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{TryFutureExt, TryStreamExt};

use super::Client;
use crate::sql::{SHOWN_AS_KEY, quoted_name, token_as_text};
use crate::{Direction, Error, Parameter, QueryOptions, Script};

impl Client {
    /// The table as this client's user sees it. Columns and simple filters are sent to the gateway.
    ///
    /// DataFusion would take a number or date token for a value, so those come as text unless `typed_tokens` is set.
    pub async fn table(&self, name: &str, typed_tokens: bool) -> crate::Result<Arc<dyn TableProvider>> {
        let options = QueryOptions { tokens_as_text: !typed_tokens, part: None, previewed: None };
        let schema = self
            .describe(&Script::split(&format!("SELECT * FROM {}", quoted_name(name)))?.bind(&[])?[0], &options)
            .await?;
        Ok(Arc::new(Table { client: self.clone(), name: name.to_owned(), schema, options }))
    }

    /// `tokenize('element', value)` and `detokenize('element', token)`, which both give text. They need Tokio's
    /// multi-threaded runtime.
    pub fn functions(&self) -> [ScalarUDF; 2] {
        // Volatile, or the planner would run them on literals and print the result in the plan.
        let signature = Signature::any(2, Volatility::Volatile);
        [Direction::Tokenize, Direction::Detokenize]
            .map(|direction| Conversion { client: self.clone(), direction, signature: signature.clone() }.into())
    }
}

struct Table {
    client: Client,
    name: String,
    schema: SchemaRef,
    options: QueryOptions,
}

#[async_trait]
impl TableProvider for Table {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    /// Inexact, so that DataFusion applies each filter again.
    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| {
            self.spell(filter, &mut Vec::new())
                .map_or(TableProviderFilterPushDown::Unsupported, |_| TableProviderFilterPushDown::Inexact)
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let schema =
            projection.map_or_else(|| Ok(self.schema()), |columns| self.schema.project(columns).map(Arc::new))?;
        let columns: Vec<String> = schema.fields().iter().map(|field| quoted_name(field.name())).collect();
        let (mut sql, mut parameters) =
            (if columns.is_empty() { "true".into() } else { columns.join(", ") }, Vec::new());
        let conditions: Vec<String> =
            filters.iter().filter_map(|filter| self.spell(filter, &mut parameters)).chain(["true".into()]).collect();
        sql = format!("SELECT {sql} FROM {} WHERE {}", quoted_name(&self.name), conditions.join(" AND "));
        sql.extend(limit.map(|limit| format!(" LIMIT {}", limit.min(i64::MAX as usize))));
        let plan = self.client.plan(&Script::split(&sql)?.bind(&parameters)?[0], &self.options).await?;
        let is_same = |(now, then): (&arrow::datatypes::FieldRef, &arrow::datatypes::FieldRef)| {
            (now.data_type(), now.metadata()) == (then.data_type(), then.metadata())
        };
        if !plan.schema.fields().iter().zip(schema.fields()).all(is_same) {
            return exec_err!("what may be seen of {} has changed; ask the client for the table again", self.name);
        }
        let part = |ticket| {
            Arc::new(Part { client: self.client.clone(), ticket, schema: Arc::clone(&schema) })
                as Arc<dyn PartitionStream>
        };
        Ok(Arc::new(StreamingTableExec::try_new(
            Arc::clone(&schema),
            plan.tickets.into_iter().map(part).collect(),
            None,
            [],
            false,
            limit,
        )?))
    }
}

impl Table {
    /// SQL for a filter that means the same to the gateway.
    fn spell(&self, filter: &Expr, parameters: &mut Vec<Parameter>) -> Option<String> {
        use Operator::*;
        match filter {
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (And | Or), right }) => {
                Some(format!("({} {op} {})", self.spell(left, parameters)?, self.spell(right, parameters)?))
            }
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Eq | NotEq | Lt | LtEq | Gt | GtEq), right }) => {
                Some(format!("{} {op} {}", self.column(left)?, literal(right, parameters)?))
            }
            Expr::InList(test) => {
                let items = test
                    .list
                    .iter()
                    .map(|item| literal(item, parameters))
                    .collect::<Option<Vec<_>>>()
                    .filter(|items| (1..=1000).contains(&items.len()))?;
                Some(format!(
                    "{} {}IN ({})",
                    self.column(&test.expr)?,
                    if test.negated { "NOT " } else { "" },
                    items.join(", ")
                ))
            }
            Expr::IsNull(column) => Some(self.column(column)? + " IS NULL"),
            Expr::IsNotNull(column) => Some(self.column(column)? + " IS NOT NULL"),
            _ => None,
        }
    }

    /// A token may have another type at the gateway, which would not compare it with a literal anyway.
    fn column(&self, expr: &Expr) -> Option<String> {
        let field = self.schema.field_with_name(&expr.try_as_col()?.name).ok()?;
        field.metadata().get(SHOWN_AS_KEY).is_none_or(|shown| shown != "token").then(|| quoted_name(field.name()))
    }
}

/// Only types whose spelling is exact.
fn literal(expr: &Expr, parameters: &mut Vec<Parameter>) -> Option<String> {
    let value = expr.as_literal()?.to_array().ok()?;
    let is_exact = |kind: &DataType| {
        kind.is_signed_integer()
            || cloakroom_tokens::is_text(kind)
            || matches!(kind, DataType::Boolean | DataType::Date32)
    };
    parameters.push(Parameter::from_arrow(&value, 0).ok().filter(|_| is_exact(value.data_type()))?);
    Some(format!("${}", parameters.len()))
}

struct Part {
    client: Client,
    ticket: String,
    schema: SchemaRef,
}

impl PartitionStream for Part {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (client, ticket, schema) = (self.client.clone(), self.ticket.clone(), Arc::clone(&self.schema));
        let batches = async move { Ok::<_, Error>(client.read(&ticket).await?.batches) }
            .try_flatten_stream()
            .map_err(DataFusionError::from);
        let batches = batches.and_then(move |batch| {
            let (columns, rows) = (
                batch.columns()[..schema.fields().len()].to_vec(),
                RecordBatchOptions::new().with_row_count(Some(batch.num_rows())),
            );
            std::future::ready(
                RecordBatch::try_new_with_options(Arc::clone(&schema), columns, &rows).map_err(DataFusionError::from),
            )
        });
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches))
    }
}

struct Conversion {
    client: Client,
    direction: Direction,
    signature: Signature,
}

impl ScalarUDFImpl for Conversion {
    fn name(&self) -> &str {
        if self.direction == Direction::Tokenize { "tokenize" } else { "detokenize" }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Utf8)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let element =
            if let ColumnarValue::Scalar(element) = &call.args[0] { element.try_as_str().flatten() } else { None };
        let Some(element) = element else {
            return exec_err!("{} takes an element's name in quotes, and a value", self.name());
        };
        let shown_as = call.arg_fields[1].metadata().get(SHOWN_AS_KEY).map(String::as_str);
        match (self.direction, shown_as) {
            (Direction::Tokenize, Some("token" | "mask")) => {
                return exec_err!("tokenize takes clear values, never tokens or masks");
            }
            (Direction::Detokenize, Some("clear" | "mask")) => return exec_err!("detokenize takes only tokens"),
            _ => {}
        }
        let values = call.args[1].to_array(call.number_rows)?;
        let converted = tokio::task::block_in_place(|| {
            tokio::runtime::Handle::current().block_on(self.client.convert(self.direction, element, &values))
        })?;
        Ok(token_as_text(&converted)?.into())
    }
}

/// Two functions may have different users, so each equals only itself.
impl PartialEq for Conversion {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Conversion {}

impl std::hash::Hash for Conversion {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.direction.hash(state);
    }
}

/// These hold credentials, so they show only what they are.
macro_rules! opaque {
    ($($name:ident),*) => {$(
        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(concat!("cloakroom::", stringify!($name)))
            }
        }
    )*};
}
opaque!(Table, Part, Conversion);
