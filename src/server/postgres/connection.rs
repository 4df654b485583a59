//! A connection after its login: simple and extended queries.
//!
//! A prepared statement is kept as text. It is authorized and planned anew each time that it runs.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::SchemaRef;
use futures::TryStreamExt;
use pgwire::api::Type;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{Bind, BindComplete, CloseComplete, Parse, ParseComplete, PortalSuspended};
use pgwire::messages::response::{
    CommandComplete, EmptyQueryResponse, NoticeResponse, ReadyForQuery, TransactionStatus,
};
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::commands::{self, Command};
use super::socket::Socket;
use super::{Canceller, Failure, Handled, error_message, parameters, report, rows};
use crate::server::{BODY_BYTES, Shared};
use crate::sql::postgres_type;
use crate::{Error, Outcome, QueryOptions, Rows, Script, Session, Statement};

const MOST_KEPT: usize = 1000;
const NO_TRANSACTIONS: &str = "each statement commits on its own here, so the changes since BEGIN stay";

pub struct Connection<'a> {
    shared: &'a Shared,
    socket: Socket,
    session: Session,
    canceller: Canceller<'a>,
    statements: HashMap<String, Prepared>,
    portals: HashMap<String, Portal>,
    transaction: Transaction,
    /// Zero is none.
    statement_timeout: Duration,
}

#[derive(Default)]
struct Transaction {
    is_open: bool,
    has_failed: bool,
    is_read_only: bool,
    has_changed: bool,
}

struct Prepared {
    script: Script,
    /// `None` where neither the client nor a description has said.
    types: Vec<Option<Type>>,
    /// The columns that the client was told to expect.
    described: Option<SchemaRef>,
    bytes: usize,
}

struct Portal {
    stage: Stage,
    formats: Vec<i16>,
    /// The columns that the client expects, and whether parameters may have changed their names and types.
    described: Option<(SchemaRef, bool)>,
    bytes: usize,
}

enum Stage {
    Empty,
    Command(Command),
    Statement(Statement),
    /// With the rest of a batch that was sent in part.
    Rows(Rows, Option<RecordBatch>),
    /// With its tag.
    Done(String),
}

/// What can end a statement early.
struct Watch {
    cancelled: CancellationToken,
    deadline: Option<Instant>,
}

impl<'a> Connection<'a> {
    pub fn new(shared: &'a Shared, socket: Socket, session: Session, canceller: Canceller<'a>) -> Self {
        let (statements, portals, transaction, statement_timeout) = Default::default();
        Self { shared, socket, session, canceller, statements, portals, transaction, statement_timeout }
    }

    pub async fn run(mut self) -> io::Result<()> {
        let Err(failure) = self.answer_messages().await else { return Ok(()) };
        self.portals.clear();
        self.socket.end(failure).await
    }

    async fn answer_messages(&mut self) -> Handled {
        self.ready().await?;
        // After an error in an extended query, everything up to the next Sync is skipped.
        let (mut is_skipping, mut is_idle) = (false, true);
        loop {
            let message = tokio::select! {
                biased;
                () = self.shared.closing.cancelled(), if is_idle => return Err(Failure::Fatal("57P01", "the gateway is shutting down".into())),
                message = self.socket.receive() => message?,
            };
            is_idle = matches!(message, Frontend::Sync(_) | Frontend::Query(_));
            is_skipping &= !matches!(message, Frontend::Sync(_));
            let handled = match message {
                Frontend::Terminate(_) => return Ok(()),
                _ if is_skipping => continue,
                other => self.answer(other).await,
            };
            match handled {
                Err(Failure::Refused(code, message)) => {
                    self.socket.send(error_message("ERROR", code, &message))?;
                    self.socket.flush().await?;
                    (self.transaction.has_failed, is_skipping) = (self.transaction.is_open, !is_idle);
                }
                other => other?,
            }
            if is_idle { self.ready().await? } else { self.socket.flush_if_full().await? }
        }
    }

    async fn answer(&mut self, message: Frontend) -> Handled {
        match message {
            Frontend::Query(query) => self.simple_query(&query.query).await,
            Frontend::Parse(parse) => self.parse(parse),
            Frontend::Bind(bind) => self.bind(bind),
            Frontend::Describe(describe) if describe.target_type == b'S' => {
                self.describe_statement(&describe.name.unwrap_or_default()).await
            }
            Frontend::Describe(describe) => self.use_portal(describe.name, None).await,
            Frontend::Execute(execute) => {
                let most = usize::try_from(execute.max_rows).ok().filter(|&most| most > 0).unwrap_or(usize::MAX);
                self.use_portal(execute.name, Some(most)).await
            }
            Frontend::Close(close) => {
                let name = close.name.unwrap_or_default();
                if close.target_type == b'S' {
                    drop(self.statements.remove(&name))
                } else {
                    drop(self.portals.remove(&name))
                }
                Ok(self.socket.send(Backend::CloseComplete(CloseComplete::new()))?)
            }
            Frontend::Flush(_) => Ok(self.socket.flush().await?),
            Frontend::Sync(_) => Ok(()),
            _ => Err(Failure::Fatal("08P01", "this message is not expected here".into())),
        }
    }

    async fn ready(&mut self) -> io::Result<()> {
        let status = match self.transaction {
            Transaction { is_open: false, .. } => TransactionStatus::Idle,
            Transaction { has_failed: true, .. } => TransactionStatus::Error,
            _ => TransactionStatus::Transaction,
        };
        if status != TransactionStatus::Transaction {
            self.portals.clear();
        }
        self.socket.send(Backend::ReadyForQuery(ReadyForQuery::new(status)))?;
        self.socket.flush().await
    }

    /// All of it is parsed before any of it runs.
    async fn simple_query(&mut self, sql: &str) -> Handled {
        let mut stages =
            self.session.split(sql)?.each().map(|script| self.stage(&script, &[])).collect::<Handled<Vec<_>>>()?;
        stages.resize_with(stages.len().max(1), || Stage::Empty);
        for stage in stages {
            let (mut portal, watch) = (Portal { stage, formats: Vec::new(), described: None, bytes: 0 }, self.watch());
            self.describe_portal(&mut portal, &watch, false).await?;
            self.execute(&mut portal, usize::MAX, &watch).await?;
        }
        Ok(())
    }

    fn parse(&mut self, Parse { name, query, type_oids, .. }: Parse) -> Handled {
        let (name, script) = (name.unwrap_or_default(), self.session.split(&query)?);
        let bytes = script.bytes();
        if script.statements() > 1 {
            return Err(Failure::Refused("42601", "a prepared statement is one statement".into()));
        } else if !name.is_empty() && self.statements.contains_key(&name) {
            return Err(Failure::Refused("42P05", "a prepared statement has this name already".into()));
        }
        self.statements.remove(&name);
        self.check_room(bytes)?;
        let mut types: Vec<_> =
            type_oids.into_iter().map(|id| Type::from_oid(id).filter(|kind| *kind != Type::UNKNOWN)).collect();
        types.resize(types.len().max(script.parameters()), None);
        self.statements.insert(name, Prepared { script, types, described: None, bytes });
        Ok(self.socket.send(Backend::ParseComplete(ParseComplete::new()))?)
    }

    fn bind(&mut self, bind: Bind) -> Handled {
        let name = bind.portal_name.clone().unwrap_or_default();
        self.portals.remove(&name);
        let prepared =
            self.statements.get(bind.statement_name.as_deref().unwrap_or_default()).ok_or_else(no_statement)?;
        let bytes = prepared.bytes + bind.parameters.iter().flatten().map(|value| value.len()).sum::<usize>();
        self.check_room(bytes)?;
        if bind.parameters.len() != prepared.types.len() {
            return Err(Failure::Refused("08P01", format!("the statement takes {} parameters", prepared.types.len())));
        }
        let read = |at: usize| {
            let is_binary = rows::is_binary(&bind.parameter_format_codes, at);
            parameters::read(bind.parameters[at].as_deref(), prepared.types[at].as_ref(), is_binary)
                .map_err(|error| error.at(format!("parameter {}", at + 1)))
        };
        let stage = self.stage(
            &prepared.script,
            &(0..prepared.script.parameters()).map(read).collect::<crate::Result<Vec<_>>>()?,
        )?;
        let described = prepared.described.clone().map(|schema| (schema, !prepared.types.is_empty()));
        self.portals.insert(name, Portal { stage, formats: bind.result_column_format_codes, described, bytes });
        Ok(self.socket.send(Backend::BindComplete(BindComplete::new()))?)
    }

    async fn describe_statement(&mut self, name: &str) -> Handled {
        let Prepared { script, types, .. } = self.statements.get(name).ok_or_else(no_statement)?;
        let (script, declared) = (script.clone(), types.clone());
        let inferred = if declared.contains(&None) { self.session.parameter_types(&script).await? } else { Vec::new() };
        let settle = |(at, declared): (usize, Option<Type>)| {
            declared.or_else(|| Some(postgres_type(inferred.get(at)?.as_ref()?).0)).unwrap_or(Type::TEXT)
        };
        let types: Vec<Type> = declared.into_iter().enumerate().map(settle).collect();
        let nulls: Vec<_> = types.iter().take(script.parameters()).map(parameters::null_of).collect();
        let schema = match self.stage(&script, &nulls)? {
            Stage::Statement(statement) => self.session.describe(&statement, &QueryOptions::default()).await?,
            Stage::Command(Command::Show(name, value)) => Some(setting(name, value)?.schema),
            _ => None,
        };
        self.socket
            .send(Backend::ParameterDescription(ParameterDescription::new(types.iter().map(Type::oid).collect())))?;
        self.socket
            .send(schema.as_ref().map_or(Backend::NoData(NoData::new()), |schema| rows::description(schema, &[])))?;
        if let Some(prepared) = self.statements.get_mut(name) {
            (prepared.types, prepared.described) = (types.into_iter().map(Some).collect(), schema);
        }
        Ok(())
    }

    /// A query starts here, so that its columns and its rows come from one decision.
    async fn describe_portal(&mut self, portal: &mut Portal, watch: &Watch, tells_of_none: bool) -> Handled {
        let schema = match &portal.stage {
            Stage::Statement(statement) if statement.changes() => {
                self.session.describe(statement, &QueryOptions::default()).await?.filter(|_| statement.has_rows())
            }
            Stage::Statement(_) | Stage::Command(Command::Show(..)) | Stage::Rows(..) => {
                self.start(portal, watch).await?;
                if let Stage::Rows(rows, _) = &portal.stage { Some(Arc::clone(&rows.schema)) } else { None }
            }
            _ => None,
        };
        portal.described = None;
        match schema {
            Some(schema) => Ok(self.socket.send(rows::description(&schema, &portal.formats))?),
            None if tells_of_none => Ok(self.socket.send(Backend::NoData(NoData::new()))?),
            None => Ok(()),
        }
    }

    async fn execute(&mut self, portal: &mut Portal, most: usize, watch: &Watch) -> Handled {
        self.start(portal, watch).await?;
        let tag = match &mut portal.stage {
            Stage::Rows(Rows { schema, batches }, rest) => {
                let (promised, mut sent) = (rows::as_described(schema, portal.described.as_ref())?, 0);
                while sent < most {
                    let next = match rest.take() {
                        Some(rest) => Some(rest),
                        None => watch.over(&mut self.socket, batches.try_next()).await?,
                    };
                    let Some(batch) = next else { break };
                    let now = batch.num_rows().min(most - sent);
                    *rest = (now < batch.num_rows()).then(|| batch.slice(now, batch.num_rows() - now));
                    rows::write(&batch.slice(0, now), &promised, &portal.formats, &mut self.socket.output)?;
                    self.socket.flush_if_full().await?;
                    sent += now;
                }
                if sent == most {
                    return Ok(self.socket.send(Backend::PortalSuspended(PortalSuspended::new()))?);
                }
                portal.stage = Stage::Done("SELECT 0".into());
                format!("SELECT {sent}")
            }
            Stage::Done(tag) => tag.clone(),
            _ => return Ok(self.socket.send(Backend::EmptyQueryResponse(EmptyQueryResponse::new()))?),
        };
        Ok(self.socket.send(Backend::CommandComplete(CommandComplete::new(tag)))?)
    }

    async fn start(&mut self, portal: &mut Portal, watch: &Watch) -> Handled {
        let ends_transaction =
            matches!(portal.stage, Stage::Command(Command::Commit | Command::Rollback | Command::RollbackToSavepoint));
        if self.transaction.has_failed && !ends_transaction {
            return Err(Failure::Refused("25P02", "the transaction has failed; end it with ROLLBACK".into()));
        }
        portal.stage = match &portal.stage {
            Stage::Command(Command::Show(name, value)) => Stage::Rows(setting(name, value)?, None),
            Stage::Command(command) => Stage::Done(self.obey(command)?.into()),
            Stage::Statement(statement) => match self.run_statement(statement, watch).await? {
                Outcome::Rows(rows) => Stage::Rows(rows, None),
                Outcome::Done(done) => {
                    self.socket.send(Backend::NoticeResponse(NoticeResponse::new(report(
                        "NOTICE",
                        "00000",
                        &done.message,
                    ))))?;
                    Stage::Done(statement.tag(done.rows))
                }
            },
            _ => return Ok(()),
        };
        Ok(())
    }

    async fn run_statement(&mut self, statement: &Statement, watch: &Watch) -> Handled<Outcome> {
        if !statement.changes() {
            return watch.over(&mut self.socket, self.session.execute(statement)).await;
        } else if self.transaction.is_read_only {
            return Err(Failure::Refused("25006", "the transaction is read-only".into()));
        }
        // A change is told to stop, and then awaited, so that the client is never told of a cancel after a commit.
        let session = self.session.clone().with_cancellation(watch.cancelled.clone());
        let mut change = std::pin::pin!(session.execute(statement));
        let outcome = tokio::select! {
            outcome = &mut change => outcome?,
            _ = watch.over(&mut self.socket, std::future::pending::<crate::Result<()>>()) => {
                watch.cancelled.cancel();
                change.await?
            }
        };
        self.transaction.has_changed = self.transaction.is_open;
        Ok(outcome)
    }

    /// Returns the tag.
    fn obey(&mut self, command: &Command) -> Handled<&'static str> {
        let Transaction { has_failed, has_changed, .. } = self.transaction;
        let undo = || if has_changed { Err(Failure::Refused("25000", NO_TRANSACTIONS.into())) } else { Ok("ROLLBACK") };
        match command {
            Command::Begin { read_only } => {
                (self.transaction.is_open, self.transaction.is_read_only) = (true, *read_only)
            }
            Command::Commit | Command::Rollback => self.transaction = Transaction::default(),
            Command::RollbackToSavepoint => self.transaction.has_failed = false,
            Command::Timeout(timeout) => self.statement_timeout = *timeout,
            Command::Deallocate(Some(name)) => drop(self.statements.remove(name).ok_or_else(no_statement)?),
            Command::Deallocate(None) => self.statements.clear(),
            Command::Discard => {
                (self.statements, self.statement_timeout) = Default::default();
                self.session.set_queue(None);
            }
            Command::Savepoint | Command::Show(..) | Command::Nothing(_) => {}
        }
        Ok(match command {
            Command::Begin { .. } => "BEGIN",
            Command::Commit if !has_failed => "COMMIT",
            Command::Commit | Command::Rollback | Command::RollbackToSavepoint => undo()?,
            Command::Savepoint => "SAVEPOINT",
            Command::Timeout(_) => "SET",
            Command::Deallocate(_) => "DEALLOCATE",
            Command::Discard => "DISCARD ALL",
            Command::Show(..) => "SHOW",
            Command::Nothing(tag) => tag,
        })
    }

    fn stage(&self, script: &Script, parameters: &[crate::Parameter]) -> Handled<Stage> {
        Ok(match commands::recognize(script) {
            Some(command) => Stage::Command(command),
            None => self.session.bind(script, parameters)?.pop().map_or(Stage::Empty, Stage::Statement),
        })
    }

    /// Sends up to `most_rows` of a portal, or else describes it. A portal that fails is gone.
    async fn use_portal(&mut self, name: Option<String>, most_rows: Option<usize>) -> Handled {
        let (name, watch) = (name.unwrap_or_default(), self.watch());
        let mut portal =
            self.portals.remove(&name).ok_or_else(|| Failure::Refused("34000", "there is no such portal".into()))?;
        match most_rows {
            Some(most) => self.execute(&mut portal, most, &watch).await?,
            None => self.describe_portal(&mut portal, &watch, true).await?,
        }
        self.portals.insert(name, portal);
        Ok(())
    }

    fn watch(&self) -> Watch {
        let deadline = Some(self.statement_timeout)
            .filter(|timeout| !timeout.is_zero())
            .and_then(|timeout| Instant::now().checked_add(timeout));
        Watch { cancelled: self.canceller.next_statement(), deadline }
    }

    fn check_room(&self, more: usize) -> Handled {
        let sizes = self
            .statements
            .values()
            .map(|prepared| prepared.bytes)
            .chain(self.portals.values().map(|portal| portal.bytes));
        match self.statements.len() + self.portals.len() < MOST_KEPT && sizes.sum::<usize>() + more <= BODY_BYTES {
            true => Ok(()),
            false => Err(Failure::Refused(
                "54000",
                "a connection keeps at most 1,000 prepared statements and portals, in 64 MiB".into(),
            )),
        }
    }
}

impl Watch {
    async fn over<T>(&self, socket: &mut Socket, work: impl Future<Output = crate::Result<T>>) -> Handled<T> {
        tokio::select! {
            biased;
            () = self.cancelled.cancelled() => Err(Failure::Refused("57014", "the statement was cancelled".into())),
            () = tokio::time::sleep_until(self.deadline.unwrap_or_else(Instant::now)), if self.deadline.is_some() => {
                Err(Failure::Refused("57014", "the statement ran past statement_timeout".into()))
            }
            done = work => Ok(done?),
            error = socket.lost() => Err(error.into()),
        }
    }
}

fn setting(name: &str, value: &str) -> Result<Rows, Error> {
    Ok(Rows::of(RecordBatch::try_from_iter([(name, Arc::new(StringArray::from(vec![value])) as ArrayRef)])?))
}

fn no_statement() -> Failure {
    Failure::Refused("26000", "there is no such prepared statement".into())
}
