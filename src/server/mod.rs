//! The gateway's three front ends. Each authenticates, and then calls a [`Session`](crate::Session).

mod flight;
mod http;
mod listen;
mod postgres;
mod tls;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use axum::http::HeaderValue;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use listen::Protocol;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use zeroize::Zeroizing;

use crate::error::refuse;
use crate::identity::{Peer, TokenScope};
use crate::{Error, Fault, Gateway, Result, Session};

/// For a TLS handshake and a login, or a request's headers.
const GREETING_TIME: Duration = Duration::from_secs(30);
const SHUTDOWN_TIME: Duration = Duration::from_secs(30);
const QUEUE_HEADER: &str = "cloakroom-queue";
const BODY_BYTES: usize = 64 << 20;

pub struct ServerOptions {
    pub http: Option<SocketAddr>,
    pub postgres: Option<SocketAddr>,
    pub flight: Option<SocketAddr>,
    /// PEM files of a certificate chain and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub connections: usize,
}

/// A gateway whose addresses are bound.
pub struct Server {
    shared: Arc<Shared>,
    listeners: Vec<(Protocol, TcpListener)>,
}

struct Shared {
    gateway: Gateway,
    tls: Option<tls::Tls>,
    most_connections: usize,
    places: Arc<Semaphore>,
    /// Of the request bodies that are in memory.
    body_bytes: AtomicUsize,
    /// Cancelled when no new work is taken.
    closing: CancellationToken,
    postgres: postgres::Connections,
    setup: http::Setup,
}

impl Server {
    pub async fn bind(gateway: Gateway, options: ServerOptions) -> Result<Self> {
        let tls = options.tls.as_ref().map(|(chain, key)| tls::Tls::read(chain, key)).transpose()?;
        let mut listeners = Vec::new();
        for (protocol, address) in
            [(Protocol::Http, options.http), (Protocol::Postgres, options.postgres), (Protocol::Flight, options.flight)]
        {
            let Some(address) = address else { continue };
            if tls.is_none() && !address.ip().to_canonical().is_loopback() {
                refuse!(
                    "{address} is not a loopback address, so it needs a certificate: give --tls-cert and --tls-key"
                );
            }
            let listener = listen::bind(address)
                .map_err(|error| Error::from(error).at(format!("--{} {address}", protocol.name())))?;
            listeners.push((protocol, listener));
        }
        if listeners.is_empty() {
            refuse!("every protocol is off");
        }
        let (places, (body_bytes, closing, postgres)) =
            (Arc::new(Semaphore::new(options.connections)), Default::default());
        Ok(Self {
            shared: Arc::new(Shared {
                gateway,
                tls,
                most_connections: options.connections,
                places,
                body_bytes,
                closing,
                postgres,
                setup: http::Setup::new()?,
            }),
            listeners,
        })
    }

    /// Each protocol's name and URL.
    pub fn urls(&self) -> Result<Vec<(&'static str, String)>> {
        let url = |(protocol, listener): &(Protocol, TcpListener)| {
            Ok((
                protocol.name(),
                format!("{}://{}", protocol.scheme(self.shared.tls.is_some()), listener.local_addr()?),
            ))
        };
        self.listeners.iter().map(url).collect()
    }

    /// While nobody can log in: what to put after the HTTP URL, for a page that creates the first administrator.
    pub async fn setup_link(&self) -> Result<Option<String>> {
        self.shared.setup.link(&self.shared.gateway).await
    }

    /// An API key for that session's user, which only this process knows.
    pub fn private_key(&self, session: &Session) -> Result<Zeroizing<String>> {
        self.shared.gateway.0.logins.private_key(session.identity().clone())
    }

    /// Serves until `stop` is ready, and then until running statements end or their time is up.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let (Self { shared, listeners }, tasks, closed) = (self, TaskTracker::new(), CancellationToken::new());
        for (protocol, listener) in listeners {
            let router = match protocol {
                Protocol::Http => Some(http::router(&shared)?),
                Protocol::Flight => Some(flight::router(&shared)),
                Protocol::Postgres => None,
            };
            tasks.spawn(listen::accept(Arc::clone(&shared), listener, protocol, router, tasks.clone(), closed.clone()));
        }
        let services = Arc::clone(&shared.gateway.0.services);
        let _tender = AbortOnDropHandle::new(tokio::spawn(async move {
            services.jobs.tend(|| services.tables.catalog.last_seen().queues.clone()).await
        }));
        tokio::select! {
            () = stop => {}
            () = sweep_hourly(&shared.gateway) => {}
            () = crate::sync::follow_all(shared.gateway.syncer()) => {}
        }
        shared.closing.cancel();
        tasks.close();
        let _out_of_time = tokio::time::timeout(SHUTDOWN_TIME, tasks.wait()).await;
        closed.cancel();
        tasks.wait().await;
        Ok(())
    }
}

impl Shared {
    /// From the `Authorization` header of HTTP or gRPC.
    async fn authenticate(&self, header: Option<&HeaderValue>, needed: TokenScope, peer: &Peer) -> Result<Session> {
        let logins = &self.gateway.0.logins;
        let identity = match header.and_then(credential) {
            Some(Presented::Bearer(bearer)) => logins.by_bearer(bearer, needed, peer).await?,
            Some(Presented::Basic(pair)) => {
                let (name, password) = pair.split_once(':').unwrap_or((&pair, ""));
                logins.by_password(name, password, peer).await?
            }
            None => {
                return Err(Fault::Unauthenticated
                    .error("log in with a password (Basic), or with a token or an API key (Bearer)"));
            }
        };
        Ok(self.gateway.session(identity, Arc::clone(&peer.client)))
    }

    /// Exchanges a password or an API key. A token that could renew itself would never end.
    async fn log_in(&self, header: Option<&HeaderValue>, scope: TokenScope, peer: &Peer) -> Result<String> {
        let session = self.authenticate(header, TokenScope::Everything, peer).await?;
        if matches!(header.and_then(credential), Some(Presented::Bearer(bearer)) if !crate::identity::Logins::is_api_key(bearer))
        {
            return Err(Error::Denied("a token is given for a password or an API key, not for another token".into()));
        }
        session.confirm_login().await?;
        self.gateway.0.logins.bearer_token(session.identity(), scope, self.gateway.runner().limits.token_lifetime)
    }
}

fn in_queue(session: Session, header: Option<&HeaderValue>) -> Session {
    session.set_queue(header.map(|name| String::from_utf8_lossy(name.as_bytes()).into_owned()));
    session
}

enum Presented<'a> {
    Basic(Zeroizing<String>),
    Bearer(&'a str),
}

fn credential(header: &HeaderValue) -> Option<Presented<'_>> {
    let (scheme, value) = header.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(Presented::Bearer(value.trim()));
    }
    // Arrow's Go client leaves out the padding.
    let pair = STANDARD_NO_PAD
        .decode(value.trim().trim_end_matches('='))
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some(Presented::Basic(String::from_utf8(pair).ok()?.into()))
}

async fn sweep_hourly(gateway: &Gateway) {
    loop {
        if let Err(error) = gateway.0.services.tables.sweep_orphans().await {
            error.report();
        }
        tokio::time::sleep(Duration::from_secs(3600)).await;
    }
}
