//! From a new connection to a session: TLS, the startup message, and the password.

use std::io;

use pgwire::api::ClientInfo;
use pgwire::api::auth::sasl::scram::ScramServerAuth;
use pgwire::api::auth::sasl::{SCRAM_SHA_256_METHOD, SCRAM_SHA_256_PLUS_METHOD};
use pgwire::messages::startup::{
    Authentication, BackendKeyData, NegotiateProtocolVersion, ParameterStatus, PasswordMessageFamily, SecretKey,
    Startup,
};
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::socket::Socket;
use super::{Canceller, Failure, Handled};
use crate::Session;
use crate::identity::{Identity, Peer};
use crate::server::Shared;

/// `None` if the client was refused, or only came to cancel a statement.
pub async fn greet<'a>(
    shared: &'a Shared,
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    peer: &Peer,
) -> io::Result<Option<(Socket, Session, Canceller<'a>)>> {
    let Some(framed) = pgwire::tokio::server::negotiate_tls::<()>(stream, tls).await? else { return Ok(None) };
    let (is_secure, parts) = (framed.is_secure(), framed.into_parts());
    let mut socket = Socket::new(parts.io, parts.read_buf, shared.gateway.runner().limits.stall_time);
    let greeted = match socket.receive().await {
        // Older clients send this without TLS, whatever the connection that it is about uses.
        Ok(Frontend::CancelRequest(request)) => {
            shared.postgres.cancel((request.pid, request.secret_key.as_i32().unwrap_or_default()));
            return Ok(None);
        }
        Ok(Frontend::Startup(_)) if shared.tls.is_some() && !is_secure => {
            Err(Failure::Fatal("28000", "this gateway takes only TLS connections".into()))
        }
        Ok(Frontend::Startup(startup)) => log_in(shared, &mut socket, &startup, peer).await,
        other => other.and(Err(unexpected())),
    };
    match greeted {
        Ok((session, canceller)) => Ok(Some((socket, session, canceller))),
        Err(failure) => socket.end(failure).await.map(|()| None),
    }
}

async fn log_in<'a>(
    shared: &'a Shared,
    socket: &mut Socket,
    startup: &Startup,
    peer: &Peer,
) -> Handled<(Session, Canceller<'a>)> {
    (socket.context.awaiting_frontend_startup, socket.context.authentication_in_progress) = (false, true);
    let extensions: Vec<String> = startup.parameters.keys().filter(|name| name.starts_with("_pq_.")).cloned().collect();
    if startup.protocol_number_minor > 0 || !extensions.is_empty() {
        socket.send(Backend::NegotiateProtocolVersion(NegotiateProtocolVersion::new(
            Startup::PROTOCOL_VERSION_3_0,
            extensions,
        )))?;
    }
    let (logins, user) = (&shared.gateway.0.logins, startup.parameters.get("user").map_or("", String::as_str));
    // The same way for every user, or it would tell who is in the directory.
    let identity = if logins.needs_passwords_themselves().await? {
        let answer =
            exchange(socket, Authentication::CleartextPassword).await?.into_password().map_err(|_| unexpected())?;
        logins.by_password(user, &zeroize::Zeroizing::new(answer.password), peer).await?
    } else {
        by_scram(shared, socket, user, peer).await?
    };
    let session = shared.gateway.session(identity, peer.client.clone());
    socket.context.authentication_in_progress = false;
    socket.send(Backend::Authentication(Authentication::Ok))?;
    for (name, value) in crate::sql::REPORTED_SETTINGS {
        socket.send(Backend::ParameterStatus(ParameterStatus::new(name.into(), value.into())))?;
    }
    let canceller = shared.postgres.register()?;
    socket.send(Backend::BackendKeyData(BackendKeyData::new(canceller.key.0, SecretKey::I32(canceller.key.1))))?;
    Ok((session, canceller))
}

async fn by_scram(shared: &Shared, socket: &mut Socket, user: &str, peer: &Peer) -> Handled<Identity> {
    let (logins, mut scram) = (&shared.gateway.0.logins, ScramServerAuth::new());
    // Some kinds of certificate have no hash to bind to.
    let binds = shared.tls.as_ref().is_some_and(|tls| scram.configure_certificate(&tls.chain_pem).is_ok());
    let methods =
        binds.then_some(SCRAM_SHA_256_PLUS_METHOD).into_iter().chain([SCRAM_SHA_256_METHOD]).map(String::from);
    let first = exchange(socket, Authentication::SASL(methods.collect()))
        .await?
        .into_sasl_initial_response()
        .map_err(|_| unexpected())?;
    let (challenge, secret) = logins.begin_scram(user).await?;
    let (ours, scram) =
        scram.on_client_first_message_with_secret(&first.data.unwrap_or_default(), secret).map_err(|_| unexpected())?;
    let last = exchange(socket, Authentication::SASLContinue(ours.into()))
        .await?
        .into_sasl_response()
        .map_err(|_| unexpected())?;
    let proof = scram.on_client_final_message(&last.data).ok().filter(|answer| answer.starts_with("v="));
    let identity = logins.finish_scram(&challenge, proof.is_some(), peer)?;
    socket.send(Backend::Authentication(Authentication::SASLFinal(proof.unwrap_or_default().into())))?;
    Ok(identity)
}

async fn exchange(socket: &mut Socket, request: Authentication) -> Handled<PasswordMessageFamily> {
    socket.send(Backend::Authentication(request))?;
    socket.flush().await?;
    if let Frontend::PasswordMessageFamily(answer) = socket.receive().await? { Ok(answer) } else { Err(unexpected()) }
}

fn unexpected() -> Failure {
    Failure::Fatal("08P01", "the login did not follow the method that was asked for".into())
}
