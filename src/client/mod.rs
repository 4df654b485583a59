//! A client of a running gateway. It holds no keys.

mod datafusion;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamDecoder;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use cloakroom_keys::is_loopback;
use futures::{StreamExt, stream};
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{RequestBuilder, Response};
use serde_json::json;
use url::Url;
use zeroize::Zeroizing;

use crate::error::{lock, refuse};
use crate::wire::{ARROW, ERROR_MARK, MESSAGE_KEY, Problem, ROWS_KEY, decode_stream, encode_stream};
use crate::{Direction, Done, Error, Fault, Outcome, Plan, QueryOptions, Result, Rows, Statement};

const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];
/// Enough for the problem that ends a failed stream.
const TAIL_BYTES: usize = 16 << 10;
/// Well within the gateway's limits on a call.
const CALL_VALUES: usize = 1 << 16;

#[derive(Clone)]
pub enum Login {
    Password { user: String, password: Zeroizing<String> },
    ApiKey(Zeroizing<String>),
}

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: Url,
    login: Login,
    queue: Arc<Mutex<Option<String>>>,
}

impl Client {
    /// `ca_file` is a PEM certificate to trust besides the system's.
    pub fn new(url: &str, login: Login, ca_file: Option<&Path>) -> Result<Self> {
        let url = Url::parse(&format!("{}/", url.trim_end_matches('/')))
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| Error::Invalid("a gateway's URL starts with http:// or https://".into()))?;
        let is_plain = url.scheme() == "http";
        if is_plain && !is_loopback(&url) {
            refuse!("over http:// the password and the data would cross the network in the clear; use https://");
        } else if !url.username().is_empty() {
            refuse!("the gateway's URL must not hold a credential");
        }
        // A proxy would see plain HTTP, and a redirect could lead anywhere. The gateway closes idle connections at 30 s.
        let mut http = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(30))
            .pool_idle_timeout(Duration::from_secs(15));
        if is_loopback(&url) {
            http = http.no_proxy().tls_built_in_root_certs(!is_plain);
        }
        if let Some(path) = ca_file {
            let certificates =
                reqwest::Certificate::from_pem_bundle(&std::fs::read(path).map_err(Error::at_path(path))?)
                    .map_err(unreachable)?;
            http = certificates.into_iter().fold(http, reqwest::ClientBuilder::add_root_certificate);
        }
        Ok(Self { http: http.build().map_err(unreachable)?, url, login, queue: Arc::default() })
    }

    /// `None` is the user's usual queue.
    pub fn set_queue(&self, name: Option<String>) {
        *lock(&self.queue) = name;
    }

    /// From `CLOAKROOM_URL` and a credential; `None` without that variable.
    pub fn from_environment() -> Result<Option<Self>> {
        let given = |name: &str| std::env::var(format!("CLOAKROOM_{name}")).ok().filter(|value| !value.is_empty());
        let Some(url) = given("URL") else { return Ok(None) };
        let login = match (given("API_KEY"), given("USER"), given("PASSWORD")) {
            (Some(key), None, None) => Login::ApiKey(key.into()),
            (None, Some(user), Some(password)) => Login::Password { user, password: password.into() },
            _ => refuse!("CLOAKROOM_URL needs either CLOAKROOM_API_KEY, or CLOAKROOM_USER and CLOAKROOM_PASSWORD"),
        };
        Self::new(&url, login, given("CA_CERT").as_deref().map(Path::new)).map(Some)
    }

    pub async fn execute(&self, statement: &Statement) -> Result<Outcome> {
        let rows = receive(self.post("v1/sql")?.json(&json!({"sql": statement.text()}))).await?;
        statement.chosen_queue().into_iter().for_each(|queue| self.set_queue(queue.clone()));
        Ok(match rows.schema.metadata().get(MESSAGE_KEY).cloned() {
            Some(message) => Outcome::Done(Done {
                message,
                rows: rows.schema.metadata().get(ROWS_KEY).and_then(|rows| rows.parse().ok()),
            }),
            None => Outcome::Rows(rows),
        })
    }

    pub async fn describe(&self, statement: &Statement, options: &QueryOptions) -> Result<SchemaRef> {
        Ok(receive(
            self.post("v1/describe")?.json(&json!({"sql": statement.text(), "tokens_as_text": options.tokens_as_text})),
        )
        .await?
        .schema)
    }

    pub async fn plan(&self, statement: &Statement, options: &QueryOptions) -> Result<Plan> {
        #[derive(serde::Deserialize)]
        struct Answer {
            schema: String,
            tickets: Vec<String>,
        }
        let request =
            self.post("v1/plan")?.json(&json!({"sql": statement.text(), "tokens_as_text": options.tokens_as_text}));
        let Answer { schema, tickets } = send(request).await?.json().await.map_err(unreachable)?;
        Ok(Plan { schema: decode_stream(BASE64.decode(schema).map_err(std::io::Error::other)?.into())?.0, tickets })
    }

    pub async fn read(&self, ticket: &str) -> Result<Rows> {
        receive(self.post("v1/read")?.json(&json!({"ticket": ticket}))).await
    }

    /// Number and date tokens come as text.
    pub async fn convert(&self, direction: Direction, element: &str, values: &ArrayRef) -> Result<ArrayRef> {
        let (path, mut converted) = (format!("v1/{direction:?}").to_lowercase(), Vec::new());
        for first in (0..values.len().max(1)).step_by(CALL_VALUES) {
            let batch = RecordBatch::try_from_iter_with_nullable([(
                "values",
                values.slice(first, CALL_VALUES.min(values.len() - first)),
                true,
            )])?;
            let request = self
                .post(&path)?
                .query(&[("element", element), ("tokens_as_text", "true")])
                .header(CONTENT_TYPE, ARROW);
            let answer = send(request.body(encode_stream(&batch.schema(), std::slice::from_ref(&batch))?))
                .await
                .map_err(|error| renumbered(error, first))?;
            converted.extend(
                decode_stream(answer.bytes().await.map_err(unreachable)?)?
                    .1
                    .iter()
                    .flat_map(|batch| batch.columns().first().cloned()),
            );
        }
        Ok(arrow::compute::concat(&converted.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    }

    fn post(&self, path: &str) -> Result<RequestBuilder> {
        let request = self.http.post(self.url.join(path).map_err(std::io::Error::other)?);
        let request = lock(&self.queue).iter().fold(request, |request, queue| request.header("cloakroom-queue", queue));
        Ok(match &self.login {
            Login::Password { user, password } => request.basic_auth(user, Some(&**password)),
            Login::ApiKey(key) => request.bearer_auth(&**key),
        })
    }
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await.map_err(unreachable)?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    Err(response
        .json()
        .await
        .map_or_else(|_| Fault::Unavailable.error(format!("the gateway answered {status}")), Problem::into_error))
}

async fn receive(request: RequestBuilder) -> Result<Rows> {
    let response = send(request.header(ACCEPT, ARROW)).await?;
    let mut reader = Reader { response, decoder: StreamDecoder::new(), unread: Buffer::default(), tail: Vec::new() };
    let first = reader.next().await?;
    let schema = reader.decoder.schema().ok_or_else(|| reader.failure())?;
    let rest = stream::try_unfold(reader, async |mut reader| Ok(reader.next().await?.map(|batch| (batch, reader))));
    let has_more = first.is_some();
    Ok(Rows {
        schema,
        batches: stream::iter(first.map(Ok)).chain(rest.take(if has_more { usize::MAX } else { 0 })).boxed(),
    })
}

struct Reader {
    response: Response,
    decoder: StreamDecoder,
    unread: Buffer,
    tail: Vec<u8>,
}

impl Reader {
    /// `None` only after the stream's own end mark.
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            if let Some(batch) = self.decoder.decode(&mut self.unread).map_err(|_| self.failure())? {
                return Ok(Some(batch));
            }
            match self.response.chunk().await {
                Ok(Some(chunk)) => {
                    self.tail.extend_from_slice(&chunk[chunk.len().saturating_sub(TAIL_BYTES)..]);
                    self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
                    self.unread = chunk.into();
                }
                Ok(None) if self.tail.ends_with(&END_OF_STREAM) && self.decoder.finish().is_ok() => return Ok(None),
                _ => return Err(self.failure()),
            }
        }
    }

    fn failure(&self) -> Error {
        let problem = memchr::memmem::rfind(&self.tail, ERROR_MARK)
            .and_then(|at| serde_json::from_slice(&self.tail[at + ERROR_MARK.len()..]).ok());
        problem.map_or_else(|| Fault::Unavailable.error("the gateway's answer was cut short"), Problem::into_error)
    }
}

/// Gives an unfit value its place among all the values, and not only those of one call.
fn renumbered(error: Error, first: usize) -> Error {
    let message = error.to_string();
    let unfit = message.strip_prefix("column \"values\": row ").and_then(|rest| rest.split_once(": "));
    match unfit.and_then(|(row, cause)| Some((row.parse::<usize>().ok()?.checked_sub(1)?, cause))) {
        Some((row, cause)) => cloakroom_tokens::Error::Unfit { row: first + row, cause: cause.into() }.into(),
        None => error,
    }
}

fn unreachable(error: reqwest::Error) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    Fault::Unavailable
        .error(format!("the gateway cannot be reached: {}", causes.last().map(ToString::to_string).unwrap_or_default()))
}
