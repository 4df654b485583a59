//! `/v1/sql`, and the calls for reading in parallel.

use axum::http::header::AUTHORIZATION;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::{Answer, Call, answer, json, results};
use crate::identity::TokenScope;
use crate::wire::{ARROW, encode_stream};
use crate::{Error, Outcome, Parameter, QueryOptions, Result, Session, Statement};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"sql": "SELECT $1 AS answer", "params": [42]}))]
struct Sql<'a> {
    sql: String,
    /// The values of `$1`, `$2`, … or of each `?`: strings, numbers, booleans, nulls or lists.
    #[serde(borrow)]
    #[schema(value_type = Option<Vec<Value>>)]
    params: Option<&'a RawValue>,
    /// Whether number and date tokens come as text.
    #[serde(default)]
    tokens_as_text: bool,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes an answer that is streamed")]
struct QueryResult {
    columns: Vec<String>,
    #[schema(value_type = Vec<Object>)]
    rows: (),
    /// What a statement with no result did.
    message: Option<String>,
    /// The rows that it wrote.
    rows_written: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct Plan {
    /// An Arrow IPC stream with no rows, in base64.
    schema: String,
    tickets: Vec<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Ticket {
    ticket: String,
}

/// Run SQL
#[utoipa::path(
    post, path = "/v1/sql", request_body = Sql,
    responses((status = 200, description = "The rows", content((QueryResult = "application/json"), (String = "text/csv"), ("application/vnd.apache.arrow.stream"))))
)]
pub async fn run(mut call: Call) -> Answer {
    let (encoding, outcome) = (call.accepted()?, outcome(&mut call).await?);
    results::send(&call, outcome, encoding).await
}

pub async fn outcome(call: &mut Call) -> Answer<Outcome> {
    let session = call.session(TokenScope::Everything).await?;
    let (statements, options) = parse(call, &session).await?;
    Ok(session.execute_with(&session.run_up_to_last(statements).await?, &options).await?)
}

/// The columns of a query's result, without running it
#[utoipa::path(
    post, path = "/v1/describe", request_body = Sql,
    responses((status = 200, description = "A stream with no rows", content(("application/vnd.apache.arrow.stream"))))
)]
pub async fn describe(mut call: Call) -> Answer {
    let session = call.session(TokenScope::Everything).await?;
    let (statements, options) = parse(&mut call, &session).await?;
    let schema = session
        .describe(only(&statements)?, &options)
        .await?
        .ok_or_else(|| Error::Invalid("this statement has no result".into()))?;
    Ok(answer(ARROW, encode_stream(&schema, &[])?))
}

/// Divide a query into tickets, which can be read at the same time and at any gateway
#[utoipa::path(post, path = "/v1/plan", request_body = Sql, responses((status = 200, description = "The tickets, in order", body = Plan)))]
pub async fn plan(mut call: Call) -> Answer {
    let session = call.session(TokenScope::Everything).await?;
    let (statements, options) = parse(&mut call, &session).await?;
    let crate::Plan { schema, tickets } = session.plan(only(&statements)?, &options).await?;
    json(&Plan { schema: BASE64.encode(encode_stream(&schema, &[])?), tickets })
}

/// Read a ticket's rows. The ticket is the credential
#[utoipa::path(
    post, path = "/v1/read", request_body = Ticket, security(()),
    responses((status = 200, description = "The rows", content((QueryResult = "application/json"), (String = "text/csv"), ("application/vnd.apache.arrow.stream"))))
)]
pub async fn read(mut call: Call) -> Answer {
    let bearer =
        if call.header(AUTHORIZATION).is_some() { Some(call.session(TokenScope::Everything).await?) } else { None };
    let (encoding, body) = (call.accepted()?, call.json_within(4 * crate::Script::LONGEST).await?);
    let Ticket { ticket } = serde_json::from_slice(&body).map_err(Error::from)?;
    let rows = Session::redeem(&call.shared.gateway, &ticket, bearer.as_ref(), &call.peer).await?;
    results::send(&call, Outcome::Rows(rows), encoding).await
}

async fn parse(call: &mut Call, session: &Session) -> Answer<(Vec<Statement>, QueryOptions)> {
    let (body, session) = (call.json().await?, session.clone());
    let parse = async move {
        let Sql { sql, params, tokens_as_text } = serde_json::from_slice(&body)?;
        let script = session.split(&sql)?;
        let parameters = match params.map(Parameter::from_json).transpose()? {
            Some(Parameter::List(parameters)) => parameters,
            Some(_) => return Err(Error::Invalid("\"params\" must be an array".into())),
            None => Vec::new(),
        };
        Ok((session.bind(&script, &parameters)?, QueryOptions { tokens_as_text, ..QueryOptions::default() }))
    };
    call.work(parse).await
}

fn only(statements: &[Statement]) -> Result<&Statement> {
    if let [statement] = statements { Ok(statement) } else { Err(Error::Invalid("give exactly one statement".into())) }
}
