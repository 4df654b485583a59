//! Plans and runs a query.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{self, DataFusionError, TableReference};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::execute_stream;
use datafusion::sql::parser;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::tokenizer::Token;
use futures::{FutureExt, StreamExt};

use super::spelling::{self, Spellings};
use super::statement::{Query, parse_query};
use super::view::TableView;
use super::{Caller, Rows, Storage, engine, errors, functions, guard, unsound};
use crate::{Error, Result};

pub async fn run(query: &Query, caller: Arc<Caller>, storage: Storage) -> Result<Rows> {
    let words = query
        .tokens
        .iter()
        .filter_map(|token| if let Token::Word(word) = &token.token { Some(word.value.to_lowercase()) } else { None });
    let mut seen = BTreeSet::new();
    let words: Vec<String> = words.filter(|word| seen.insert(word.clone())).collect();
    // The engine's catalog holds only these, so any other table does not exist for it.
    let views = words
        .iter()
        .filter(|word| caller.table(word).is_ok())
        .map(|name| TableView::new(&caller, name))
        .collect::<Result<Vec<_>>>()?;
    let reveals = seen.contains("detokenize") || views.iter().any(TableView::reveals);
    let schemas: Vec<Schema> = views.iter().map(TableView::stored_schema).collect();
    let spellings = Spellings::new(schemas.iter(), &query.tokens);
    let mut respelled = parse_query(spellings.respell(&query.tokens))?;
    unsound::mend_or_refuse(&mut respelled)?;

    let start = async {
        let session = engine::session(functions::for_queries(&caller))?;
        for view in &views {
            let name = spellings.of(&view.table.name);
            session
                .schema_for_ref(TableReference::bare(name.as_str()))?
                .register_table(name, view.provider(&caller, &spellings, &storage)?)?;
        }
        let mut plan = guard::check(plan(&session, respelled, &caller).await?, &caller)?;
        if let Some(explain) = query.explain {
            plan = LogicalPlanBuilder::new(plan).explain(explain.verbose, explain.analyze)?.build()?;
        }
        execute_stream(session.create_physical_plan(&plan).await?, session.task_ctx())
    };
    let stream = std::panic::AssertUnwindSafe(start).catch_unwind().await.map_err(engine_failed)?;
    let stream = stream.map_err(|error| errors::while_planning(&error, &query.tokens))?;

    let schema = with_aliases(&stream.schema(), &spelling::aliases(&*parse_query(query.tokens.clone())?), &spellings);
    let named = Arc::clone(&schema);
    let batches = std::panic::AssertUnwindSafe(stream).catch_unwind().map(move |batch| {
        let batch = batch.map_err(engine_failed)?.map_err(|error| errors::while_running(&error, reveals))?;
        let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows())).with_match_field_names(false);
        Ok(RecordBatch::try_new_with_options(Arc::clone(&named), batch.columns().to_vec(), &rows)?)
    });
    Ok(Rows { schema, batches: batches.boxed() })
}

async fn plan(session: &SessionState, query: Box<ast::Query>, caller: &Caller) -> common::Result<LogicalPlan> {
    let statement = parser::Statement::Statement(Box::new(ast::Statement::Query(query)));
    let plan = session.statement_to_plan(statement).await.map_err(|error| {
        let missing = error
            .find_root()
            .message()
            .strip_prefix("table '")
            .and_then(|rest| rest.strip_suffix("' not found").map(str::to_owned));
        missing.map_or(error, |name| {
            DataFusionError::from(caller.no_table(name.strip_prefix("datafusion.public.").unwrap_or(&name)))
        })
    })?;
    engine::check_only_reads(&plan)?;
    Ok(plan)
}

/// Gives aliases their own spelling back, where a column's name had decided it.
fn with_aliases(schema: &Schema, aliases: &[String], spellings: &Spellings) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| {
        let name = aliases.iter().find(|alias| spellings.of(alias) == *field.name()).unwrap_or(field.name());
        field.as_ref().clone().with_name(name).with_nullable(true)
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

fn engine_failed<T>(_panic: T) -> Error {
    Error::Sql("the engine failed on this statement".into())
}
