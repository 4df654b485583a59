//! Statements that change tables and views.
//!
//! The engine's own DML takes `WHERE false` for no condition at all, so none of it is used. A write is planned as
//! ordinary queries behind the same barrier and guard, which give the new values and where the old rows are stored.

mod alter;
mod assign;
mod compose;
mod create;
mod parse;
mod parts;
mod rows;

use std::sync::Arc;

use arrow::datatypes::DataType;
use cloakroom_policies::Privilege;
pub use compose::Target;
pub use parse::starts_statement;
pub use parts::{LoadMode, LoadRequest, SealedLoad, elements_lacked, write_file};
use tokio_util::sync::CancellationToken;

use super::Done;
use super::query::{QueryOptions, Resolved};
use super::text::statement::Query;
use super::text::words::Tokens;
use crate::Result;
use crate::caller::{Caller, Request};
use crate::catalog::{Change, State, Table};
use crate::tables::{TableChange, retrying};

#[derive(Clone)]
pub struct Write {
    /// Empty for a VACUUM of everything.
    pub table: String,
    action: Action,
}

#[derive(Clone)]
enum Action {
    /// With `overwrites`, the first step deletes every row that the caller sees.
    Rows {
        steps: Vec<Step>,
        overwrites: bool,
    },
    CreateTable {
        columns: Vec<NewColumn>,
        key: Vec<String>,
        if_absent: bool,
    },
    /// A table, or a materialized view.
    CreateFrom {
        query: Query,
        is_view: bool,
        if_absent: bool,
    },
    CreateView {
        query: Query,
        if_absent: bool,
        replaces: bool,
    },
    Refresh,
    Alter(Alter),
    Vacuum,
}

/// For UPDATE and DELETE, the query's first column says where each row is, and the rows come in that order.
#[derive(Clone)]
struct Step {
    privilege: Privilege,
    /// What the query's other columns go into. For an INSERT, none means all.
    columns: Vec<String>,
    query: Query,
    /// Each placeholder that is all of a value, and that value's place.
    placeholders: Vec<(String, usize)>,
}

#[derive(Clone)]
struct NewColumn {
    name: String,
    data_type: Tokens,
    element: Option<String>,
    is_required: bool,
    is_key: bool,
}

#[derive(Clone)]
enum Alter {
    Add(NewColumn),
    Drop(String),
    Rename(String, String),
    Protect(String, String),
    AddKey(Vec<String>),
    /// In microseconds.
    Ttl(Option<i64>),
}

/// A write that is ready to commit.
struct Staged {
    change: Option<TableChange>,
    finish: Finish,
    done: Done,
}

/// Changes the table further at the commit, and gives the changes that go with it.
type Finish = Box<dyn FnOnce(&Arc<State>, &mut Table) -> Result<Vec<Change>> + Send>;

/// What a write is computed with. It may block.
struct Job {
    caller: Arc<Caller>,
    stop: CancellationToken,
}

impl Write {
    pub(super) fn queries(&self) -> impl Iterator<Item = &Query> {
        let (steps, query) = match &self.action {
            Action::Rows { steps, .. } => (&steps[..], None),
            Action::CreateFrom { query, .. } | Action::CreateView { query, .. } => (&[][..], Some(query)),
            _ => (&[][..], None),
        };
        steps.iter().map(|step| &step.query).chain(query)
    }

    pub fn is_definition(&self) -> bool {
        matches!(
            self.action,
            Action::CreateTable { .. } | Action::CreateFrom { .. } | Action::CreateView { .. } | Action::Alter(_)
        )
    }

    /// The type of each placeholder that is stored in a column as it is.
    pub fn assigned_placeholders(&self, caller: &Caller) -> Vec<(String, DataType)> {
        let Action::Rows { steps, .. } = &self.action else { return Vec::new() };
        let of_step = |step: &Step| {
            let table = caller.table_for(step.privilege, &self.table).ok()?;
            let destinations = assign::destinations(caller, &table, &step.columns).ok()?;
            Some(
                step.placeholders
                    .iter()
                    .filter_map(|(mark, at)| Some((mark.clone(), destinations.get(*at)?.clear_type(&table))))
                    .collect::<Vec<_>>(),
            )
        };
        steps.iter().filter_map(of_step).flatten().collect()
    }

    /// Whether it only adds rows, whatever the table holds.
    fn is_blind(&self, table: &Table) -> bool {
        let only_inserts = |step: &Step| {
            step.privilege == Privilege::Insert
                && step.query.target.is_none()
                && !step.query.relations.contains(&table.name)
        };
        matches!(&self.action, Action::Rows { steps, .. } if steps.iter().all(only_inserts))
            && table.primary_key.is_empty()
    }

    /// Checked before the work, and again at the commit.
    fn authorize(&self, caller: &Caller) -> Result<()> {
        match &self.action {
            Action::Rows { steps, .. } => steps.iter().try_for_each(|step| rows::authorize(caller, &self.table, step)),
            Action::CreateView { replaces: true, .. } if caller.state.tables.contains_key(&self.table) => {
                create::require_create(caller, &self.table)
                    .and(caller.table_for(Privilege::Alter, &self.table).map(drop))
            }
            Action::CreateTable { .. } | Action::CreateFrom { .. } | Action::CreateView { .. } => {
                create::require_create(caller, &self.table)
            }
            Action::Refresh | Action::Alter(_) | Action::Vacuum => {
                caller.table_for(Privilege::Alter, &self.table).map(drop)
            }
        }
    }

    fn stage(&self, job: &Job) -> Result<Staged> {
        let (name, existing) =
            (&self.table, || job.caller.state.tables.get(&self.table).ok_or_else(|| job.caller.no_table(&self.table)));
        let _hold = existing()
            .ok()
            .filter(|table| !self.is_blind(table))
            .map(|table| job.wait(job.caller.services().tables.hold(table)))
            .transpose()?;
        match &self.action {
            Action::CreateTable { if_absent: true, .. }
            | Action::CreateFrom { if_absent: true, .. }
            | Action::CreateView { if_absent: true, .. }
                if existing().is_ok() =>
            {
                Ok(Staged::new(None, format!("{name} exists already"), None))
            }
            Action::Rows { steps, overwrites } => {
                rows::stage(job, existing()?, steps, *overwrites, self.is_blind(existing()?))
            }
            Action::CreateTable { columns, key, .. } => create::table(job, name, columns, key),
            Action::CreateFrom { query, is_view, .. } => create::from_query(job, name, query, *is_view),
            Action::CreateView { query, replaces, .. } => create::view(job, name, query, *replaces),
            Action::Refresh => create::refresh(job, existing()?),
            Action::Alter(alter) => alter::stage(job, existing()?, alter),
            Action::Vacuum => alter::vacuum(job, existing()?),
        }
    }
}

pub async fn execute(write: &Write, request: &Request) -> Result<Done> {
    if !matches!(write.action, Action::Vacuum) {
        return commit(write, request).await;
    }
    let caller = request.caller().await?;
    let is_own = |table: &&Arc<Table>| {
        matches!(table.storage, crate::catalog::Storage::Stored(_))
            && caller.table_for(Privilege::Alter, &table.name).is_ok()
    };
    let mut messages = Vec::new();
    for name in if write.table.is_empty() {
        caller.state.tables.values().filter(is_own).map(|table| &table.name).collect()
    } else {
        vec![&write.table]
    } {
        // Each commit carries a record of its own.
        let request = Request { activity: request.activity.branch(), ..request.clone() };
        messages.push(commit(&Write { table: name.clone(), action: Action::Vacuum }, &request).await?.message);
    }
    request.services.tables.sweep_orphans().await?;
    Ok(Done {
        message: if messages.is_empty() { "there is no table to vacuum".into() } else { messages.join("; ") },
        rows: None,
    })
}

async fn commit(write: &Write, request: &Request) -> Result<Done> {
    let (tables, first) = (&request.services.tables, request.caller().await?);
    write.authorize(&first)?;
    let turn = match first.state.tables.get(&write.table).filter(|table| !write.is_blind(table)) {
        Some(table) => Some(tables.take_turn(table).await),
        None => None,
    };
    let attempt = || async {
        let (caller, work) = (request.caller().await?, write.clone());
        write.authorize(&caller)?;
        let Staged { change, finish, done } =
            request.runner.finish_blocking(move |stop| work.stage(&Job { caller, stop })).await?;
        request.activity.note(|record| record.rows = done.rows);
        let recheck = |state: &Arc<State>, table: &mut Table| {
            write.authorize(&*request.caller_in(state)?).and_then(|()| finish(state, table))
        };
        if let Some(mut change) = change {
            tables.commit(&mut change, Some(&request.activity), recheck).await?;
        }
        Ok(done)
    };
    let done = retrying(attempt).await?;
    drop(turn);
    tables.tidy(&write.table).await;
    Ok(done)
}

impl Staged {
    fn new(change: Option<TableChange>, message: String, rows: Option<u64>) -> Self {
        Self { change, finish: Box::new(|_, _| Ok(Vec::new())), done: Done { message, rows } }
    }

    fn and(self, finish: impl FnOnce(&Arc<State>, &mut Table) -> Result<Vec<Change>> + Send + 'static) -> Self {
        Self { finish: Box::new(finish), ..self }
    }
}

impl Job {
    fn resolve(&self, query: &Query) -> Result<Resolved> {
        Resolved::new(query, Arc::clone(&self.caller), &QueryOptions::default())
    }

    /// Ends early if the statement is cancelled.
    fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let asked = self.caller.request.cancellation.clone().unwrap_or_default();
        let done = self.caller.request.runner.block_on(self.stop.run_until_cancelled(asked.run_until_cancelled(work)));
        done.flatten().unwrap_or_else(|| Err(crate::jobs::killed()))
    }

    /// Between steps that do not wait.
    fn check(&self) -> Result<()> {
        self.wait(async { Ok(()) })
    }
}

fn rows_in_words(rows: u64) -> String {
    format!("{rows} row{}", if rows == 1 { "" } else { "s" })
}
