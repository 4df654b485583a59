//! Flight SQL. Prepared statements and tickets carry their own state, so any gateway can serve the next call.

use std::pin::Pin;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::sql::metadata::{SqlInfoData, SqlInfoDataBuilder};
use arrow_flight::sql::server::{FlightSqlService, PeekableFlightDataStream};
use arrow_flight::sql::*;
use arrow_flight::{
    Action, FlightDescriptor, FlightEndpoint, FlightInfo, HandshakeRequest, HandshakeResponse, IpcMessage, SchemaAsIpc,
    Ticket,
};
use axum::http::header::AUTHORIZATION;
use bytes::Bytes;
use cloakroom_formats::conform;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use prost_flight::Message;
use serde::{Deserialize, Serialize};
use tonic::{Code, Request, Response, Status, Streaming};

use super::{BODY_BYTES, Shared};
use crate::identity::{Peer, TokenScope};
use crate::sql::{CATALOG, SCHEMA};
use crate::wire::{compact, decode_stream, encode_stream};
use crate::{Error, Fault, Outcome, Parameter, QueryOptions, Rows, Session, Statement};

/// Starts a ticket that is the result itself. A sealed one is base64, which has no such byte.
const READY: u8 = 0;

type Answer<T> = Result<Response<T>, Status>;
type Data = Answer<<Flight as FlightService>::DoGetStream>;

pub fn router(shared: &Arc<Shared>) -> axum::Router {
    let service = FlightServiceServer::new(Flight(Arc::clone(shared))).max_decoding_message_size(BODY_BYTES);
    tonic::service::Routes::new(service).prepare().into_axum_router()
}

struct Flight(Arc<Shared>);

/// A prepared statement's handle. Its owner may change it at will, since it is authorized at each use.
#[derive(Serialize, Deserialize)]
struct Prepared {
    sql: String,
    parameters: Vec<Parameter>,
}

#[tonic::async_trait]
impl FlightSqlService for Flight {
    type FlightService = Self;

    async fn do_handshake(
        &self,
        request: Request<Streaming<HandshakeRequest>>,
    ) -> Answer<Pin<Box<dyn Stream<Item = Result<HandshakeResponse, Status>> + Send>>> {
        let (header, peer) = credentials(&request)?;
        let token = self.0.log_in(header.as_ref(), TokenScope::Everything, &peer).await?;
        let mut response = Response::new(
            stream::iter([Ok(HandshakeResponse { protocol_version: 0, payload: token.clone().into() })]).boxed(),
        );
        response
            .metadata_mut()
            .insert("authorization", format!("Bearer {token}").parse().map_err(|_| Status::internal("no token"))?);
        Ok(response)
    }

    async fn get_flight_info_statement(
        &self,
        query: CommandStatementQuery,
        request: Request<FlightDescriptor>,
    ) -> Answer<FlightInfo> {
        Ok(Response::new(
            plan(&self.session(&request).await?, &Prepared { sql: query.query, parameters: Vec::new() }).await?,
        ))
    }

    async fn get_flight_info_prepared_statement(
        &self,
        query: CommandPreparedStatementQuery,
        request: Request<FlightDescriptor>,
    ) -> Answer<FlightInfo> {
        Ok(Response::new(
            plan(&self.session(&request).await?, &Prepared::read(&query.prepared_statement_handle)?).await?,
        ))
    }

    async fn do_get_statement(&self, ticket: TicketStatementQuery, request: Request<Ticket>) -> Data {
        let (session, (_, peer)) = (self.session(&request).await?, credentials(&request)?);
        send(match ticket.statement_handle.first() {
            Some(&READY) => {
                let (schema, batches) = decode_stream(ticket.statement_handle.slice(1..))?;
                Rows { schema, batches: stream::iter(batches).map(Ok).boxed() }
            }
            _ => {
                Session::redeem(
                    &self.0.gateway,
                    &String::from_utf8_lossy(&ticket.statement_handle),
                    Some(&session),
                    &peer,
                )
                .await?
            }
        })
    }

    async fn do_put_statement_update(
        &self,
        update: CommandStatementUpdate,
        request: Request<PeekableFlightDataStream>,
    ) -> Result<i64, Status> {
        Ok(run_update(&self.session(&request).await?, &Prepared { sql: update.query, parameters: Vec::new() }).await?)
    }

    async fn do_action_create_prepared_statement(
        &self,
        query: ActionCreatePreparedStatementRequest,
        request: Request<Action>,
    ) -> Result<ActionCreatePreparedStatementResult, Status> {
        let session = self.session(&request).await?;
        let script = session.split(&query.query)?;
        let types = session.parameter_types(&script).await?;
        let nulls: Vec<Parameter> =
            types.iter().map(|known| known.as_ref().map_or(Parameter::Null, Parameter::null_of)).collect();
        // JDBC takes a statement with no columns for an update. Any error comes again when it is run.
        let columns = match script.bind(&nulls).as_deref() {
            Ok([statement]) => session.columns_if_allowed(statement).await,
            _ => None,
        };
        let fields = types
            .into_iter()
            .zip(1..)
            .map(|(known, number)| Field::new(format!("${number}"), known.unwrap_or(DataType::Utf8), true));
        Ok(ActionCreatePreparedStatementResult {
            parameter_schema: ipc(&widely_known(&Schema::new(fields.collect::<Vec<_>>())))?,
            dataset_schema: columns.map(|columns| ipc(&widely_known(&columns))).transpose()?.unwrap_or_default(),
            prepared_statement_handle: Prepared { sql: query.query, parameters: Vec::new() }.handle()?,
        })
    }

    async fn do_action_close_prepared_statement(
        &self,
        _: ActionClosePreparedStatementRequest,
        _: Request<Action>,
    ) -> Result<(), Status> {
        Ok(())
    }

    async fn do_put_prepared_statement_query(
        &self,
        query: CommandPreparedStatementQuery,
        request: Request<PeekableFlightDataStream>,
    ) -> Result<DoPutPreparedStatementResult, Status> {
        self.session(&request).await?;
        let (mut rows, prepared) = (self.parameters(request).await?, Prepared::read(&query.prepared_statement_handle)?);
        if rows.len() > 1 {
            return Err(Status::invalid_argument("a query takes one row of parameters"));
        }
        Ok(DoPutPreparedStatementResult {
            prepared_statement_handle: Some(
                Prepared { parameters: rows.pop().unwrap_or_default(), ..prepared }.handle()?,
            ),
        })
    }

    async fn do_put_prepared_statement_update(
        &self,
        update: CommandPreparedStatementUpdate,
        request: Request<PeekableFlightDataStream>,
    ) -> Result<i64, Status> {
        let (session, mut prepared) =
            (self.session(&request).await?, Prepared::read(&update.prepared_statement_handle)?);
        let (mut rows, mut written) = (self.parameters(request).await?, 0);
        rows.resize_with(rows.len().max(1), Vec::new);
        for parameters in rows {
            prepared.parameters = parameters;
            written += run_update(&session, &prepared).await?;
        }
        Ok(written)
    }

    async fn get_flight_info_catalogs(
        &self,
        query: CommandGetCatalogs,
        request: Request<FlightDescriptor>,
    ) -> Answer<FlightInfo> {
        self.listing(query.into_builder().schema(), request).await
    }

    async fn get_flight_info_schemas(
        &self,
        query: CommandGetDbSchemas,
        request: Request<FlightDescriptor>,
    ) -> Answer<FlightInfo> {
        self.listing(query.into_builder().schema(), request).await
    }

    async fn get_flight_info_tables(
        &self,
        query: CommandGetTables,
        request: Request<FlightDescriptor>,
    ) -> Answer<FlightInfo> {
        self.listing(query.into_builder().schema(), request).await
    }

    async fn get_flight_info_table_types(
        &self,
        query: CommandGetTableTypes,
        request: Request<FlightDescriptor>,
    ) -> Answer<FlightInfo> {
        self.listing(query.into_builder().schema(), request).await
    }

    async fn get_flight_info_sql_info(
        &self,
        query: CommandGetSqlInfo,
        request: Request<FlightDescriptor>,
    ) -> Answer<FlightInfo> {
        let schema = query.into_builder(&about()?).schema();
        self.listing(schema, request).await
    }

    async fn do_get_catalogs(&self, query: CommandGetCatalogs, request: Request<Ticket>) -> Data {
        self.session(&request).await?;
        let mut catalogs = query.into_builder();
        catalogs.append(CATALOG);
        send(Rows::of(catalogs.build()?))
    }

    async fn do_get_schemas(&self, query: CommandGetDbSchemas, request: Request<Ticket>) -> Data {
        self.session(&request).await?;
        let mut schemas = query.into_builder();
        schemas.append(CATALOG, SCHEMA);
        send(Rows::of(schemas.build()?))
    }

    async fn do_get_tables(&self, query: CommandGetTables, request: Request<Ticket>) -> Data {
        let (session, mut tables) = (self.session(&request).await?, query.into_builder());
        for (table, schema) in session.tables().await? {
            tables.append(
                CATALOG,
                SCHEMA,
                &table.name,
                if table.definition.is_some() { "VIEW" } else { "TABLE" },
                &widely_known(&schema),
            )?;
        }
        send(Rows::of(tables.build()?))
    }

    async fn do_get_table_types(&self, query: CommandGetTableTypes, request: Request<Ticket>) -> Data {
        self.session(&request).await?;
        let mut types = query.into_builder();
        types.append("TABLE");
        types.append("VIEW");
        send(Rows::of(types.build()?))
    }

    async fn do_get_sql_info(&self, query: CommandGetSqlInfo, request: Request<Ticket>) -> Data {
        self.session(&request).await?;
        send(Rows::of(query.into_builder(&about()?).build()?))
    }

    async fn register_sql_info(&self, _: i32, _: &SqlInfo) {}
}

impl Flight {
    /// The future holds no part of the request, whose body is not `Sync`.
    fn session<T>(&self, request: &Request<T>) -> impl Future<Output = Result<Session, Status>> + use<'_, T> {
        let (credentials, queue) =
            (credentials(request), request.metadata().as_ref().get(super::QUEUE_HEADER).cloned());
        async move {
            let (header, peer) = credentials?;
            Ok(super::in_queue(
                self.0.authenticate(header.as_ref(), TokenScope::Everything, &peer).await?,
                queue.as_ref(),
            ))
        }
    }

    /// For a list of catalogs, tables and the like, whose ticket is the command itself.
    async fn listing(&self, schema: SchemaRef, request: Request<FlightDescriptor>) -> Answer<FlightInfo> {
        self.session(&request).await?;
        let endpoint = FlightEndpoint::new().with_ticket(Ticket::new(request.into_inner().cmd));
        Ok(Response::new(FlightInfo::new().try_with_schema(&schema).map_err(Error::from)?.with_endpoint(endpoint)))
    }

    /// Each row of the uploaded batches. They are framed as an IPC stream, to go through the same checks as any.
    async fn parameters(&self, request: Request<PeekableFlightDataStream>) -> Result<Vec<Vec<Parameter>>, Status> {
        let (mut messages, mut stream) = (request.into_inner(), Vec::new());
        let stalled = |_| Status::deadline_exceeded("the parameters stopped arriving");
        while let Some(message) = tokio::time::timeout(self.0.gateway.runner().limits.stall_time, messages.try_next())
            .await
            .map_err(stalled)??
        {
            if !message.data_header.is_empty() {
                let len = (message.data_header.len() as u32).to_le_bytes();
                stream.extend([&[0xff; 4], &len[..], &message.data_header, &message.data_body].concat());
            }
            if stream.len() > BODY_BYTES {
                return Err(Fault::TooLarge.error("the parameters are over 64 MiB").into());
            }
        }
        if stream.is_empty() {
            return Ok(Vec::new());
        }
        stream.extend([0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0]);
        let (_, batches) = decode_stream(stream.into())?;
        if batches.iter().map(|batch| batch.num_rows() * batch.num_columns().max(1)).sum::<usize>() > 1_000_000 {
            return Err(Fault::TooLarge.error("there are over 1,000,000 parameters").into());
        }
        let row = |batch: &RecordBatch, row| {
            batch.columns().iter().map(|column| Parameter::from_arrow(column, row)).collect()
        };
        Ok(batches
            .iter()
            .flat_map(|batch| (0..batch.num_rows()).map(|at| row(batch, at)))
            .collect::<crate::Result<_>>()?)
    }
}

impl Prepared {
    fn read(handle: &[u8]) -> crate::Result<Self> {
        serde_json::from_slice(handle).map_err(|_| Error::Invalid("this is no prepared statement".into()))
    }

    fn handle(&self) -> crate::Result<Bytes> {
        Ok(serde_json::to_vec(self)?.into())
    }

    async fn run_up_to_last(&self, session: &Session) -> crate::Result<Statement> {
        session.run_up_to_last(session.bind(&session.split(&self.sql)?, &self.parameters)?).await
    }
}

/// A change is made now, since a ticket can be redeemed any number of times.
async fn plan(session: &Session, prepared: &Prepared) -> crate::Result<FlightInfo> {
    let statement = prepared.run_up_to_last(session).await?;
    let (schema, tickets): (_, Vec<Bytes>) = if statement.changes() {
        match session.execute(&statement).await? {
            Outcome::Done(_) => (Arc::new(Schema::empty()), Vec::new()),
            Outcome::Rows(Rows { schema, batches }) => {
                let stream = encode_stream(&schema, &batches.try_collect::<Vec<_>>().await?)?;
                (schema, vec![[&[READY], &stream[..]].concat().into()])
            }
        }
    } else {
        let plan = session.plan(&statement, &QueryOptions::default()).await?;
        (plan.schema, plan.tickets.into_iter().map(Bytes::from).collect())
    };
    let endpoint = |statement_handle| {
        FlightEndpoint::new()
            .with_ticket(Ticket::new(TicketStatementQuery { statement_handle }.as_any().encode_to_vec()))
    };
    Ok(FlightInfo::new()
        .try_with_schema(&widely_known(&schema))?
        .with_endpoints(tickets.into_iter().map(endpoint).collect())
        .with_ordered(true))
}

async fn run_update(session: &Session, prepared: &Prepared) -> crate::Result<i64> {
    match session.execute(&prepared.run_up_to_last(session).await?).await? {
        Outcome::Done(done) => Ok(done.rows.unwrap_or(0) as i64),
        Outcome::Rows(rows) => rows.batches.try_fold(0, async |_, _| Ok(0)).await,
    }
}

fn send(Rows { schema, batches }: Rows) -> Data {
    let (schema, sent) = (widely_known(&schema), widely_known(&schema));
    let batches = batches
        .map(move |batch| compact(&conform(&batch?, &sent)?))
        .map_err(|error| FlightError::Tonic(Box::new(error.into())));
    Ok(Response::new(FlightDataEncoderBuilder::new().with_schema(schema).build(batches).map_err(Status::from).boxed()))
}

/// Without views and dictionaries, which not every driver reads.
fn widely_known(schema: &Schema) -> SchemaRef {
    let mut plain = |leaf: &Field| {
        Ok::<_, std::convert::Infallible>(leaf.clone().with_data_type(
            match cloakroom_tokens::plain_type(leaf.data_type()) {
                DataType::Utf8View => DataType::Utf8,
                DataType::BinaryView => DataType::Binary,
                other => other.clone(),
            },
        ))
    };
    Arc::new(Schema::new(
        schema.fields().iter().flat_map(|field| cloakroom_formats::map_leaves(field, &mut plain)).collect::<Vec<_>>(),
    ))
}

fn ipc(schema: &Schema) -> crate::Result<Bytes> {
    let IpcMessage(bytes) = SchemaAsIpc::new(schema, &IpcWriteOptions::default()).try_into()?;
    Ok(bytes)
}

fn about() -> Result<SqlInfoData, FlightError> {
    let mut info = SqlInfoDataBuilder::new();
    info.append(SqlInfo::FlightSqlServerName, "Cloakroom");
    info.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
    info.append(SqlInfo::FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
    info.append(SqlInfo::FlightSqlServerReadOnly, false);
    info.append(SqlInfo::FlightSqlServerSql, true);
    info.append(SqlInfo::FlightSqlServerSubstrait, false);
    info.append(SqlInfo::FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
    info.append(SqlInfo::SqlIdentifierQuoteChar, "\"");
    info.build()
}

fn credentials<T>(request: &Request<T>) -> Result<(Option<axum::http::HeaderValue>, Peer), Status> {
    let peer = request.extensions().get().cloned().ok_or_else(|| Status::internal("the connection has no address"))?;
    Ok((request.metadata().as_ref().get(AUTHORIZATION).cloned(), peer))
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.fault() {
            Fault::Invalid => Code::InvalidArgument,
            Fault::Unauthenticated => Code::Unauthenticated,
            Fault::Denied => Code::PermissionDenied,
            Fault::Conflict => Code::Aborted,
            Fault::TooLarge | Fault::Throttled { .. } => Code::ResourceExhausted,
            Fault::TimedOut => Code::DeadlineExceeded,
            Fault::Cancelled => Code::Cancelled,
            Fault::Unavailable => Code::Unavailable,
        };
        // It travels in a header, and gRPC clients take 8 KiB of those.
        Self::new(code, error.for_client().chars().take(1500).collect::<String>())
    }
}
