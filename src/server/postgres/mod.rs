//! The Postgres wire protocol, on `pgwire`'s messages and SCRAM. Its own connection loop takes messages of up to
//! 1 GiB and any number of prepared statements, so the loop here is ours.

mod commands;
mod connection;
mod login;
mod numeric;
mod parameters;
mod rows;
mod socket;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use pgwire::messages::PgWireBackendMessage as Backend;
use pgwire::messages::response::ErrorResponse;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{GREETING_TIME, Shared};
use crate::error::lock;
use crate::identity::Peer;
use crate::{Error, Fault};

/// What cancels each connection's statement, by the two random numbers that only its client knows.
#[derive(Default)]
pub struct Connections(Mutex<HashMap<(i32, i32), CancellationToken>>);

/// A connection's entry, until it is dropped.
struct Canceller<'a> {
    connections: &'a Connections,
    key: (i32, i32),
}

/// Why a message was not answered as asked.
enum Failure {
    /// An SQLSTATE and a message, after which the connection goes on.
    Refused(&'static str, String),
    /// The same, after which it ends.
    Fatal(&'static str, String),
    Lost(io::Error),
}

type Handled<T = ()> = Result<T, Failure>;

pub async fn serve(shared: &Arc<Shared>, stream: TcpStream, tls: Option<TlsAcceptor>, peer: Peer) -> io::Result<()> {
    let greeting = tokio::time::timeout(GREETING_TIME, login::greet(shared, stream, tls, &peer));
    let Some((socket, session, canceller)) =
        shared.closing.run_until_cancelled(greeting).await.transpose()?.transpose()?.flatten()
    else {
        return Ok(());
    };
    connection::Connection::new(shared, socket, session, canceller).run().await
}

pub fn fatal_message(code: &str, message: &str) -> io::Result<Vec<u8>> {
    let mut bytes = bytes::BytesMut::new();
    error_message("FATAL", code, message).encode(&mut bytes)?;
    Ok(bytes.into())
}

fn error_message(severity: &str, code: &str, message: &str) -> Backend {
    let mut fields = report(severity, code, message);
    // By this name, drivers know to prepare the statement again.
    fields.extend((code == "0A000").then(|| (b'R', "RevalidateCachedQuery".into())));
    Backend::ErrorResponse(ErrorResponse::new(fields))
}

fn report(severity: &str, code: &str, message: &str) -> Vec<(u8, String)> {
    let message = message.chars().filter(|&letter| letter != '\0').take(4000).collect();
    vec![(b'S', severity.into()), (b'V', severity.into()), (b'C', code.into()), (b'M', message)]
}

impl Connections {
    fn register(&self) -> crate::Result<Canceller<'_>> {
        let mut random = [0; 8];
        cloakroom_keys::fill_random(&mut random)?;
        let random = i64::from_ne_bytes(random);
        Ok(Canceller { connections: self, key: ((random >> 32) as i32 & i32::MAX, random as i32) })
    }

    fn cancel(&self, key: (i32, i32)) {
        lock(&self.0).get(&key).inspect(|statement| statement.cancel());
    }
}

impl Canceller<'_> {
    /// A request that came before this has no effect on what follows.
    fn next_statement(&self) -> CancellationToken {
        let statement = CancellationToken::new();
        lock(&self.connections.0).insert(self.key, statement.clone());
        statement
    }
}

impl Drop for Canceller<'_> {
    fn drop(&mut self) {
        lock(&self.connections.0).remove(&self.key);
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Lost(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.for_client();
        let code = match error.fault() {
            Fault::Unauthenticated => return Self::Fatal("28P01", message),
            Fault::Invalid if message.contains("syntax error") => "42601",
            Fault::Invalid if message.contains("division by zero") => "22012",
            Fault::Invalid => "42000",
            Fault::Denied => "42501",
            Fault::Conflict => "40001",
            Fault::TooLarge => "54000",
            Fault::Throttled { .. } => "53400",
            Fault::TimedOut | Fault::Cancelled => "57014",
            Fault::Unavailable => "58000",
        };
        Self::Refused(code, message)
    }
}
