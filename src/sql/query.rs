//! Plans and runs a query.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use cloakroom_policies::Privilege;
use datafusion::common::{self, DataFusionError, TableReference};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::execute_stream;
use datafusion::sql::parser;
use datafusion::sql::sqlparser::ast::{self, Visit};
use futures::StreamExt;

use super::guard::{self, Guarded};
use super::presentation::Presentation;
use super::spelling::Spellings;
use super::statement::{Kind, Query, parse_query};
use super::view::TableView;
use super::{Caller, Part, Rows, Script, engine, errors, functions, system, unsound};
use crate::tables::Hold;
use crate::{Error, Result};

#[derive(Clone, Default)]
pub struct QueryOptions {
    /// For engines that would take a number or date token for a value.
    pub tokens_as_text: bool,
    pub(crate) part: Option<Part>,
}

/// A query whose names are settled for one caller.
pub(super) struct Resolved {
    pub caller: Arc<Caller>,
    /// The engine's catalog holds only these, so any other table does not exist for it.
    pub views: Vec<TableView>,
    query: Query,
    options: QueryOptions,
    spellings: Spellings,
    is_on_catalog: bool,
}

pub(super) struct Planned {
    pub session: SessionState,
    pub guarded: Guarded,
}

pub async fn run(query: &Query, caller: Arc<Caller>, options: &QueryOptions) -> Result<Rows> {
    let resolved = Resolved::new(query, Arc::clone(&caller), options)?;
    let holds = resolved.hold().await?;
    let rows = caller.services().runner.stream(resolved.start(holds)).await?;
    // The first batch is being computed meanwhile.
    let mut reveals = false;
    caller.request.activity.note(|record| reveals = !record.revealed.is_empty() || record.detokenized.is_some());
    if reveals {
        caller.request.activity.announce_reveal().await?;
    }
    Ok(rows)
}

pub async fn describe(query: &Query, caller: Arc<Caller>, options: &QueryOptions) -> Result<SchemaRef> {
    let resolved = Resolved::new(query, Arc::clone(&caller), options)?;
    caller.services().runner.finish(async move { resolved.schema(resolved.plan().await?) }).await
}

/// The type that each placeholder is compared with or cast to, where that can be told.
pub async fn parameter_types(script: &Script, caller: Arc<Caller>) -> Vec<Option<DataType>> {
    let infer = async {
        let Some(Kind::Query(query)) = script.unbound()?.pop().map(|statement| statement.kind) else {
            return Ok(Default::default());
        };
        let resolved = Resolved::new(&query, Arc::clone(&caller), &QueryOptions::default())?;
        let types = async move {
            resolved.unguarded().await?.1.get_parameter_types().map_err(|error| resolved.explain(&error))
        };
        caller.services().runner.finish(types).await
    };
    // Any error comes again when the statement is bound.
    let mut types = infer.await.unwrap_or_default();
    (1..=script.parameters()).map(|number| types.remove(&format!("${number}")).flatten()).collect()
}

/// The last parts of the names that a statement uses as tables, in small letters.
pub(super) fn relations(tree: &impl Visit) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let ControlFlow::<std::convert::Infallible>::Continue(()) = ast::visit_relations(tree, |name| {
        names.extend(name.0.last().and_then(|part| part.as_ident()).map(|part| part.value.to_lowercase()));
        ControlFlow::Continue(())
    });
    names
}

impl Resolved {
    pub fn new(query: &Query, caller: Arc<Caller>, options: &QueryOptions) -> Result<Self> {
        let is_on_catalog = system::is_on_catalog(query, &caller);
        let visible = query.relations.iter().filter(|name| !is_on_catalog && caller.table(name).is_ok());
        let mut views = visible.map(|name| TableView::new(&caller, name)).collect::<Result<Vec<_>>>()?;
        if let Some((part, view)) = options.part.as_ref().zip(views.first_mut()) {
            part.rewind(view)?;
        }
        let schemas: Vec<Schema> = views.iter().map(TableView::stored_schema).collect();
        let spellings = Spellings::new(schemas.iter(), if is_on_catalog { &[] } else { &query.tokens });
        Ok(Self { caller, views, query: query.clone(), options: options.clone(), spellings, is_on_catalog })
    }

    pub async fn hold(&self) -> Result<Vec<Hold>> {
        futures::future::try_join_all(self.views.iter().map(|view| self.caller.services().tables.hold(&view.table)))
            .await
    }

    pub async fn plan(&self) -> Result<Planned> {
        let (session, plan) = self.unguarded().await?;
        let mut guarded = guard::check(plan, &self.caller).map_err(|error| self.explain(&error))?;
        if let Some(explain) = self.query.explain {
            let explained = LogicalPlanBuilder::new(guarded.plan).explain(explain.verbose, explain.analyze);
            guarded = Guarded {
                plan: explained.and_then(LogicalPlanBuilder::build).map_err(|error| self.explain(&error))?,
                marks: Vec::new(),
                ..guarded
            };
        }
        Ok(Planned { session, guarded })
    }

    /// Types are final only once the engine has added its casts.
    pub fn schema(&self, Planned { session, guarded }: Planned) -> Result<SchemaRef> {
        let plan = session.optimize(&guarded.plan).map_err(|error| self.explain(&error))?;
        Ok(self.presentation(plan.schema().inner(), guarded)?.schema)
    }

    async fn start(self, holds: Vec<Hold>) -> Result<Rows> {
        let Planned { session, guarded } = self.plan().await?;
        for (element, values) in &guarded.lookups {
            self.caller.spend(Privilege::Lookup, element, *values).await?;
        }
        if guarded.detokenizes {
            self.caller.request.activity.note(|record| record.detokenized = Some(0));
        }
        let physical = session.create_physical_plan(&guarded.plan).await;
        let stream =
            physical.and_then(|plan| execute_stream(plan, session.task_ctx())).map_err(|error| self.explain(&error))?;
        let reveals = guarded.detokenizes || self.views.iter().any(TableView::reveals);
        let presentation = self.presentation(&stream.schema(), guarded)?;
        let schema = Arc::clone(&presentation.schema);
        let batches = stream.map(move |batch| {
            let _until_the_stream_ends = &holds;
            presentation.apply(&batch.map_err(|error| errors::while_running(&error, reveals))?)
        });
        Ok(Rows { schema, batches: batches.boxed() })
    }

    async fn unguarded(&self) -> Result<(SessionState, LogicalPlan)> {
        let Self { caller, spellings, options, .. } = self;
        let mut query = parse_query(spellings.respell(&self.query.tokens))?;
        unsound::mend_or_refuse(&mut query)?;
        let functions = if self.is_on_catalog { system::functions(caller) } else { functions::for_queries(caller) };
        let now = options.part.as_ref().and_then(Part::planned_at).unwrap_or(caller.now);
        let mut session = engine::session(functions, &caller.services().runner, now);
        if options.part.is_some() {
            // One thread keeps the rows in order, so that a reader can take up a part where it broke off.
            session.config_mut().options_mut().execution.target_partitions = 1;
        }
        let mut tables = if self.is_on_catalog { system::adapt(&mut query, caller)? } else { Vec::new() };
        let plan = async {
            for view in &self.views {
                tables.push((spellings.of(&view.table.name), view.provider(caller, spellings, options.part.as_ref())?));
            }
            for (name, table) in tables {
                session.schema_for_ref(TableReference::bare(name.as_str()))?.register_table(name, table)?;
            }
            plan(&session, query, caller).await
        };
        let plan = plan.await.map_err(|error| self.explain(&error))?;
        Ok((session, plan))
    }

    /// Gives aliases their own spelling back, where a column's name had decided it.
    fn presentation(&self, schema: &SchemaRef, guarded: Guarded) -> Result<Presentation> {
        let name = |name: &str| match self.query.aliases.iter().find(|alias| self.spellings.of(alias) == name) {
            Some(alias) => alias.clone(),
            None if self.is_on_catalog => system::column_name(name).to_owned(),
            None => name.to_owned(),
        };
        Presentation::new(schema, name, guarded.marks, self.options.tokens_as_text)
    }

    fn explain(&self, error: &DataFusionError) -> Error {
        errors::while_planning(error, &self.query.tokens)
    }
}

async fn plan(session: &SessionState, query: Box<ast::Query>, caller: &Caller) -> common::Result<LogicalPlan> {
    let statement = parser::Statement::Statement(Box::new(ast::Statement::Query(query)));
    let plan = session.statement_to_plan(statement).await.map_err(|error| {
        let missing = error
            .find_root()
            .message()
            .strip_prefix("table '")
            .and_then(|rest| rest.strip_suffix("' not found").map(str::to_owned));
        let prefix = format!("{}.{}.", engine::CATALOG, engine::SCHEMA);
        missing
            .map_or(error, |name| DataFusionError::from(caller.no_table(name.strip_prefix(&prefix).unwrap_or(&name))))
    })?;
    engine::check_only_reads(&plan)?;
    Ok(plan)
}
