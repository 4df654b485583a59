//! Accepting connections, and the life of an HTTP or gRPC one.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use super::{GREETING_TIME, Shared, postgres};
use crate::Error;
use crate::identity::Peer;

const IDLE_TIME: Duration = Duration::from_secs(300);
const FULL: &str = "the gateway has as many connections as --connections allows";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Postgres,
    Flight,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        ["http", "postgres", "flight"][self as usize]
    }

    pub fn scheme(self, has_tls: bool) -> &'static str {
        [["http", "https"], ["postgresql"; 2], ["grpc", "grpc+tls"]][self as usize][usize::from(has_tls)]
    }

    fn alpn(self) -> &'static [&'static str] {
        [&["h2", "http/1.1"][..], &["postgresql"], &["h2"]][self as usize]
    }
}

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

/// `router` is for the protocols that run over HTTP. `closed` ends every connection at once.
pub async fn accept(
    shared: Arc<Shared>,
    listener: TcpListener,
    protocol: Protocol,
    router: Option<Router>,
    tasks: TaskTracker,
    closed: CancellationToken,
) {
    let tls = shared.tls.as_ref().map(|tls| tls.acceptor(protocol.alpn()));
    while let Some(accepted) = shared.closing.run_until_cancelled(listener.accept()).await {
        let (socket, address) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                Error::from(error).at("accepting a connection").report();
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let Ok(place) = Arc::clone(&shared.places).try_acquire_owned() else {
            tokio::spawn(timeout(Duration::from_millis(500), turn_away(socket, protocol, tls.is_some())));
            continue;
        };
        let peer = Peer { address: address.ip(), client: format!("{} {address}", protocol.name()).into() };
        let (shared, tls, router) = (Arc::clone(&shared), tls.clone(), router.clone());
        tasks.spawn(closed.clone().run_until_cancelled_owned(async move {
            // A connection's failure is its client's to notice.
            let twin = (protocol == Protocol::Flight).then(|| socket2::SockRef::from(&socket).try_clone());
            let _ = serve(&shared, socket, tls, router, peer).await;
            if let Some(Ok(twin)) = twin {
                let _ =
                    timeout(Duration::from_secs(5), async { linger(TcpStream::from_std(twin.into())?).await }).await;
            }
            drop(place);
        }));
    }
}

async fn serve(
    shared: &Arc<Shared>,
    socket: TcpStream,
    tls: Option<TlsAcceptor>,
    router: Option<Router>,
    peer: Peer,
) -> io::Result<()> {
    let options = socket2::SockRef::from(&socket);
    options.set_tcp_nodelay(true)?;
    options.set_keepalive(true)?;
    // The kernel ends a connection whose client takes no bytes for this long.
    #[cfg(target_os = "linux")]
    options.set_tcp_user_timeout(Some(shared.gateway.runner().limits.stall_time.min(Duration::from_secs(86_400))))?;
    match (router, tls) {
        (None, tls) => postgres::serve(shared, socket, tls, peer).await,
        (Some(router), Some(tls)) => {
            serve_http(shared, timeout(GREETING_TIME, tls.accept(socket)).await??, router, peer).await
        }
        (Some(router), None) => serve_http(shared, socket, router, peer).await,
    }
}

async fn serve_http(
    shared: &Shared,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
    peer: Peer,
) -> io::Result<()> {
    let requests = AtomicUsize::new(0);
    let service = hyper::service::service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        requests.fetch_add(1, Ordering::Relaxed);
        request.extensions_mut().insert(peer.clone());
        router.clone().oneshot(request)
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(GREETING_TIME);
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(256)
        .max_header_list_size(1 << 20)
        .max_send_buf_size(1 << 20);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    let idle = async {
        sleep(GREETING_TIME).await;
        let mut seen = 0;
        while std::mem::replace(&mut seen, requests.load(Ordering::Relaxed)) != seen {
            sleep(IDLE_TIME).await;
        }
    };
    tokio::select! {
        served = connection.as_mut() => return served.map_err(io::Error::other),
        () = shared.closing.cancelled() => {}
        () = idle => {}
    }
    // Requests that are under way still finish.
    connection.as_mut().graceful_shutdown();
    let limits = &shared.gateway.runner().limits;
    let patience =
        if requests.load(Ordering::Relaxed) == 0 { Duration::ZERO } else { limits.statement_time + limits.stall_time };
    timeout(patience, connection).await?.map_err(io::Error::other)
}

/// Says why, where that takes no handshake.
async fn turn_away(mut socket: TcpStream, protocol: Protocol, has_tls: bool) -> io::Result<()> {
    let mut greeting = [0; 4096];
    // A client that is still writing would get a reset instead of the answer.
    let read = socket.read(&mut greeting).await?;
    let answer = match protocol {
        Protocol::Postgres => {
            // Clients do not trust, and so do not show, an error in answer to a request for TLS.
            if read == 8 && !has_tls {
                socket.write_all(b"N").await?;
                let _startup = socket.read(&mut greeting).await?;
            }
            postgres::fatal_message("53300", FULL)?
        }
        Protocol::Http if !has_tls => {
            let body =
                serde_json::to_string(&crate::wire::Problem::new(axum::http::StatusCode::SERVICE_UNAVAILABLE, FULL))?;
            let headers = "content-type: application/problem+json\r\nconnection: close\r\nretry-after: 1";
            format!("HTTP/1.1 503 Service Unavailable\r\n{headers}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
                .into_bytes()
        }
        _ => Vec::new(),
    };
    socket.write_all(&answer).await?;
    linger(socket).await
}

/// Closing a socket that has unread input, such as HTTP/2's window updates, throws away what it has yet to send.
async fn linger(mut socket: TcpStream) -> io::Result<()> {
    let _closed_already = socket.shutdown().await;
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop)
}
