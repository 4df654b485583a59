use std::sync::Arc;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::Session;
use crate::audit::{Action, Recording};
use crate::caller::Request;
use crate::catalog::Table;
use crate::error::{lock, refuse};
use crate::identity::{Identity, Peer};
use crate::jobs::Admitted;
use crate::sql::{self, Outcome, Parameter, Part, QueryOptions, Rows, Script, Statement};
use crate::{Error, Fault, Gateway, Result};

const MOST_RUNNING: usize = 256;
const TICKET: &str = "ticket";

/// A query that can be read in pieces, at any gateway.
pub struct Plan {
    pub schema: SchemaRef,
    pub tickets: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Ticket {
    identity: Identity,
    sql: String,
    tokens_as_text: bool,
    part: Option<Part>,
    queue: Option<String>,
}

impl Session {
    /// As `Script::split_limited`, but SQL that is refused leaves an audit record. So does `bind`.
    pub fn split(&self, sql: &str) -> Result<Script> {
        Script::split_limited(sql).or_else(|error| self.refuse(error))
    }

    pub fn bind(&self, script: &Script, parameters: &[Parameter]) -> Result<Vec<Statement>> {
        script.bind(parameters).or_else(|error| self.refuse(error))
    }

    /// Records SQL that could not be parsed. Its text is left out, since any part of it could be a value.
    pub fn refuse<T>(&self, error: Error) -> Result<T> {
        self.begin(Action::Statement)?.0.finish(Err(error))
    }

    pub async fn execute(&self, statement: &Statement) -> Result<Outcome> {
        self.execute_with(statement, &QueryOptions::default()).await
    }

    pub async fn execute_with(&self, statement: &Statement, options: &QueryOptions) -> Result<Outcome> {
        let (recording, mut request) = self.begin_statement(statement).await?;
        let run = async {
            let place = (
                self.take_place()?,
                if statement.is_job() { Some(self.admit(&mut request, options.part.is_some()).await?) } else { None },
            );
            let outcome = sql::execute(statement, &request, options).await?;
            statement.chosen_queue().into_iter().for_each(|queue| self.set_queue(queue.clone()));
            Ok((place, outcome))
        };
        match run.await {
            Ok((place, Outcome::Rows(rows))) => Ok(Outcome::Rows(record_rows(rows, recording, place))),
            other => recording.finish(other.map(|(_, outcome)| outcome)),
        }
    }

    /// Runs all but the last statement, which is returned. Only that one may have rows.
    pub async fn run_up_to_last(&self, mut statements: Vec<Statement>) -> Result<Statement> {
        let Some(last) = statements.pop() else { refuse!("there is no statement") };
        if statements.iter().any(Statement::has_rows) {
            refuse!("only the last statement of a request may return rows");
        }
        for (statement, number) in statements.iter().zip(1..) {
            self.execute(statement).await.map_err(|error| error.at(format!("statement {number}")))?;
        }
        Ok(last)
    }

    /// The columns that a statement would give, if any.
    pub async fn describe(&self, statement: &Statement, options: &QueryOptions) -> Result<Option<SchemaRef>> {
        let (recording, request) = self.begin_statement(statement).await?;
        recording.finish_if_failed(async { sql::describe(statement, request.caller().await?, options).await }.await)
    }

    /// As `describe`, but a refusal is neither told nor recorded, since it will come again when the statement runs.
    pub(crate) async fn columns_if_allowed(&self, statement: &Statement) -> Option<SchemaRef> {
        let (recording, request) = self.begin(Action::Statement).ok()?;
        let columns = async { sql::describe(statement, request.caller().await?, &QueryOptions::default()).await };
        recording.finish_if_failed(Ok(columns.await.ok().flatten())).ok()?
    }

    /// For each placeholder, the type that it is used as, where that can be told.
    pub async fn parameter_types(&self, script: &Script) -> Result<Vec<Option<DataType>>> {
        let (recording, request) = self.begin(Action::Statement)?;
        recording.finish_if_failed(async { Ok(sql::parameter_types(script, request.caller().await?).await) }.await)
    }

    /// Nothing is read until a ticket is redeemed.
    pub async fn plan(&self, statement: &Statement, options: &QueryOptions) -> Result<Plan> {
        let ((recording, request), expires) = (self.begin_statement(statement).await?, self.expiry());
        let plan = async {
            let divided = sql::divide(statement, request.caller().await?, options, expires).await?;
            let ((Some(schema), parts), false) = (divided, statement.changes()) else {
                refuse!("only a query can be planned")
            };
            let parts = if parts.is_empty() { vec![None] } else { parts.into_iter().map(Some).collect() };
            let (identity, sql, tokens_as_text) = (&self.identity, statement.text(), options.tokens_as_text);
            let seal = |part| {
                self.sealer().seal(
                    TICKET,
                    &Ticket { identity: identity.clone(), sql: sql.clone(), tokens_as_text, part, queue: self.queue() },
                    expires,
                )
            };
            Ok(Plan { schema, tickets: parts.into_iter().map(seal).collect::<Result<_>>()? })
        };
        recording.finish_if_failed(plan.await)
    }

    /// Runs a ticket's part as the user whom it names. If someone is logged in too, it must be that user.
    pub(crate) async fn redeem(gateway: &Gateway, ticket: &str, bearer: Option<&Self>, peer: &Peer) -> Result<Rows> {
        let Ticket { identity, sql, tokens_as_text, part, queue } = gateway.0.logins.open(TICKET, ticket, peer)?;
        let session = match bearer {
            Some(bearer) if bearer.identity.name() != identity.name() => {
                return bearer.refuse(Error::Denied("the ticket is another user's".into()));
            }
            Some(bearer) => bearer.clone(),
            None => gateway.session(identity, Arc::clone(&peer.client)),
        };
        session.set_queue(queue.or(session.queue()));
        let statement = session.run_up_to_last(Statement::parse_all(&sql)?).await?;
        match session.execute_with(&statement, &QueryOptions { tokens_as_text, part, previewed: None }).await? {
            Outcome::Rows(rows) => Ok(rows),
            Outcome::Done(_) => refuse!("the ticket is for no query"),
        }
    }

    /// Each table that the user may select, with its columns as they see them.
    pub(crate) async fn tables(&self) -> Result<Vec<(Arc<Table>, Schema)>> {
        let (recording, request) = self.begin(Action::Statement)?;
        request.activity.note(|record| record.statement = Some("SHOW TABLES".into()));
        recording.finish(async { sql::visible_tables(&request.caller().await?) }.await)
    }

    async fn begin_statement(&self, statement: &Statement) -> Result<(Recording, Request)> {
        let (recording, request) = self.begin(if statement.changes() { Action::Change } else { Action::Statement })?;
        // The catalog decides which names are kept, and another process may just have added one.
        let state = request.services.tables.catalog.state().await?;
        request.activity.note(|record| sql::note_statement(statement, &state, record));
        Ok((recording, request))
    }

    fn take_place(&self) -> Result<Arc<()>> {
        let place = Arc::clone(lock(&self.gateway.0.running).entry(self.identity.name().to_owned()).or_default());
        match Arc::strong_count(&place) <= MOST_RUNNING + 1 {
            true => Ok(place),
            false => Err(Fault::Throttled { wait_seconds: 1 }
                .error(format!("a user runs at most {MOST_RUNNING} statements at once"))),
        }
    }
}

/// The record ends with the rows, and counts those that were delivered.
fn record_rows(Rows { schema, batches }: Rows, recording: Recording, place: (Arc<()>, Option<Admitted>)) -> Rows {
    place.1.iter().for_each(|job| job.set_unread(true));
    recording.activity().note(|record| record.rows = Some(0));
    let batches = futures::stream::try_unfold((batches, recording, place), |(mut batches, recording, place)| async {
        place.1.iter().for_each(|job| job.set_unread(false));
        match batches.try_next().await {
            Ok(Some(batch)) => {
                if let Err(error) = recording.activity().announce_values().await {
                    return recording.finish(Err(error));
                }
                recording.activity().note(|record| *record.rows.get_or_insert(0) += batch.num_rows() as u64);
                place.1.iter().for_each(|job| job.set_unread(true));
                Ok(Some((batch, (batches, recording, place))))
            }
            ended => recording.finish(ended.map(|_| None)),
        }
    });
    Rows { schema, batches: batches.boxed() }
}
