//! Plans and runs a query.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{Schema, SchemaRef};
use cloakroom_policies::Privilege;
use datafusion::common::{self, DataFusionError, TableReference};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::execute_stream;
use datafusion::sql::parser;
use datafusion::sql::sqlparser::ast::{self, Visit};
use futures::{FutureExt, StreamExt};

use super::guard::{self, Guarded};
use super::mend::{literals, unsound};
use super::presentation::Presentation;
use super::scan::row_rules;
use super::source::{Source, Way};
use super::text::spelling::Spellings;
use super::text::statement::{Query, parse_query};
use super::view::TableView;
use super::{Part, Rows, engine, functions, system};
use crate::caller::Caller;
use crate::catalog::Definition;
use crate::error::{engine_errors, refuse};
use crate::tables::Hold;
use crate::{Error, Result};

#[derive(Clone, Default)]
pub struct QueryOptions {
    /// For engines that would take a number or date token for a value.
    pub tokens_as_text: bool,
    pub(crate) part: Option<Part>,
    /// The user whose view of a table an administrator wants to see.
    pub(crate) previewed: Option<String>,
}

/// A query whose names are settled for one caller.
pub(super) struct Resolved {
    pub caller: Arc<Caller>,
    /// By the name that the query uses. The engine's catalog holds only these, so no other table exists for it.
    pub sources: Vec<(String, Source)>,
    pub way: Way,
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
    let rows = caller.request.runner.stream(async move { resolved.start(resolved.plan()?, holds).await }).await?;
    // The first batch is being computed meanwhile.
    let mut reveals = false;
    caller.request.activity.note(|record| {
        if query.explain.is_some_and(|explain| !explain.analyze) {
            record.revealed.clear();
        }
        reveals = !record.revealed.is_empty() || record.detokenized.is_some()
    });
    if reveals {
        caller.request.activity.announce_reveal().await?;
    }
    Ok(rows)
}

pub async fn describe(query: &Query, caller: Arc<Caller>, options: &QueryOptions) -> Result<SchemaRef> {
    let resolved = Resolved::new(query, Arc::clone(&caller), options)?;
    caller.request.runner.finish(async move { resolved.schema(&resolved.plan()?) }).await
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
        Self::on_way(query, caller, options, Way::default())
    }

    pub fn on_way(query: &Query, caller: Arc<Caller>, options: &QueryOptions, way: Way) -> Result<Self> {
        let (is_on_catalog, mut sources) = (system::is_on_catalog(query, &caller), Vec::new());
        for name in query.relations.iter().filter(|_| !is_on_catalog) {
            let target = query.target.as_ref().filter(|target| target.relation == *name);
            if target.is_none() && way.owners.last().unwrap_or(&caller).table(name).is_err() {
                continue;
            }
            let mut source = Source::new(&caller, &way, target.map_or(name, |target| &target.table))?;
            if let Source::Table(view) = &mut source {
                view.has_system_columns = query.names_system_column
                    && way.owners.is_empty()
                    && caller.access.is_administrator()
                    && !view.table.primary_key.is_empty();
                view.row_column = target.map(|target| target.row_column.clone());
                options.part.iter().try_for_each(|part| part.rewind(view))?;
            }
            if let Some(user) = &options.previewed {
                let Source::Table(view) = &mut source else {
                    refuse!("a view has no preview; choose a table below it")
                };
                view.narrow_to(&caller.acting_for(Some(user))?)?;
            }
            sources.push((name.clone(), source));
        }
        let schemas: Vec<Schema> = sources.iter().map(|(_, source)| source.names()).collect();
        let spellings = Spellings::new(schemas.iter(), if is_on_catalog { &[] } else { &query.tokens });
        Ok(Self { caller, sources, way, query: query.clone(), options: options.clone(), spellings, is_on_catalog })
    }

    /// Without the columns that its tables have gained since.
    pub fn limited_to(mut self, definition: &Definition) -> Self {
        for (name, source) in &mut self.sources {
            if let (Source::Table(view), Some(then)) = (source, definition.sources.get(name)) {
                view.columns.retain(|column| then.contains(column.stored.name()));
            }
        }
        self
    }

    /// With those below its views.
    pub fn tables(&self) -> Vec<&TableView> {
        self.sources.iter().flat_map(|(_, source)| source.tables()).collect()
    }

    pub async fn hold(&self) -> Result<Vec<Hold>> {
        futures::future::try_join_all(
            self.tables().into_iter().map(|view| self.caller.services().tables.hold(&view.table)),
        )
        .await
    }

    pub fn plan(&self) -> Result<Planned> {
        let (session, plan) = self.unguarded()?;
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
    pub fn schema(&self, Planned { session, guarded }: &Planned) -> Result<SchemaRef> {
        let plan = session.optimize(&guarded.plan).map_err(|error| self.explain(&error))?;
        Ok(self.presentation(plan.schema().inner(), guarded)?.schema)
    }

    pub async fn start(&self, Planned { session, guarded }: Planned, holds: Vec<Hold>) -> Result<Rows> {
        for (element, values) in &guarded.lookups {
            self.caller.spend(Privilege::Lookup, element, *values).await?;
        }
        if guarded.detokenizes {
            self.caller.request.activity.note(|record| _ = record.detokenized.get_or_insert(0));
        }
        let physical = session.create_physical_plan(&guarded.plan).await;
        let stream =
            physical.and_then(|plan| execute_stream(plan, session.task_ctx())).map_err(|error| self.explain(&error))?;
        let reveals = guarded.detokenizes || self.tables().into_iter().any(TableView::reveals);
        let presentation = self.presentation(&stream.schema(), &guarded)?;
        let schema = Arc::clone(&presentation.schema);
        let batches = stream.map(move |batch| {
            let _until_the_stream_ends = &holds;
            presentation.apply(&batch.map_err(|error| engine_errors::while_running(&error, reveals))?)
        });
        let (caller, columns) = (Arc::clone(&self.caller), Arc::clone(&schema));
        let last_row = futures::stream::iter(self.query.explain.filter(|explain| explain.analyze)).map(move |_| {
            let count = match caller.reveals_unseen_rows.load(Ordering::Relaxed) {
                true => "not shown for this view".to_owned(),
                false => caller.values_revealed.load(Ordering::Relaxed).to_string(),
            };
            let cells = ["Values revealed".to_owned(), count];
            let cells = cells.map(|cell| Arc::new(StringArray::from(vec![cell])) as ArrayRef);
            Ok(RecordBatch::try_new(Arc::clone(&columns), cells.into())?)
        });
        Ok(Rows { schema, batches: batches.chain(last_row).boxed() })
    }

    /// Only for finding names and types. It must never be run.
    pub fn unguarded(&self) -> Result<(SessionState, LogicalPlan)> {
        let Self { caller, spellings, options, .. } = self;
        let mut query = parse_query(spellings.respell(&self.query.tokens))?;
        unsound::mend_or_refuse(&mut query)?;
        if self.query.names_system_column {
            let has_them = |name: &str| {
                self.sources.iter().any(|(own, source)| {
                    own == name && matches!(source, Source::Table(view) if view.has_system_columns)
                })
            };
            row_rules::exclude_from_stars(&mut query, has_them);
        }
        let functions = if self.is_on_catalog { system::functions(caller) } else { functions::for_queries(caller) };
        let now = options.part.as_ref().and_then(Part::planned_at).unwrap_or(caller.now);
        let mut session = engine::session(functions, &caller.request.runner, now);
        if self.query.has_exact_numbers {
            session.config_mut().options_mut().sql_parser.parse_float_as_decimal = true;
            literals::keep_text(&mut query);
        } else if options.part.is_some() {
            // One thread keeps the rows in order, so that a reader can take up a part where it broke off.
            session.config_mut().options_mut().execution.target_partitions = 1;
        }
        let mut tables = if self.is_on_catalog { system::adapt(&mut query, caller)? } else { Vec::new() };
        let plan = || {
            for (name, source) in &self.sources {
                tables.push((spellings.of(name), source.provider(caller, spellings, options.part.as_ref())?));
            }
            for (name, table) in tables {
                session.schema_for_ref(TableReference::bare(name.as_str()))?.register_table(name, table)?;
            }
            // Its catalog is in memory, so the planner never waits.
            plan(&session, query, self.way.owners.last().unwrap_or(caller))
                .now_or_never()
                .unwrap_or_else(|| common::internal_err!("the planner waited"))
        };
        let plan = plan().map_err(|error| self.explain(&error))?;
        Ok((session, plan))
    }

    /// Gives an alias its own spelling back, where a column's name had decided it.
    pub fn result_name(&self, name: &str) -> String {
        match self.query.aliases.iter().find(|alias| self.spellings.of(alias) == name) {
            Some(alias) => alias.clone(),
            None if self.is_on_catalog => system::column_name(name).to_owned(),
            None => name.to_owned(),
        }
    }

    pub fn explain(&self, error: &DataFusionError) -> Error {
        match (engine_errors::while_planning(error, &self.query.tokens), &self.query.target) {
            (Error::Sql(message), Some(target)) => Error::Sql(target.hide_in(&message)),
            (other, _) => other,
        }
    }

    fn presentation(&self, schema: &SchemaRef, guarded: &Guarded) -> Result<Presentation> {
        Presentation::new(schema, |name| self.result_name(name), guarded.marks.clone(), self.options.tokens_as_text)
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
