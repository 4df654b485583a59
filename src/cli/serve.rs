//! `serve`.

use std::io::{self, Write};

use cloakroom_formats::Formats;
use tokio::signal::unix::{SignalKind, signal};

use super::arguments::Serve;
use super::note;
use crate::error::refuse;
use crate::{Creation, Gateway, Limits, Result, Server, ServerOptions};

pub async fn run(serve: Serve, formats: Formats) -> Result<()> {
    let queries = super::runtime()?;
    let limits = Limits {
        statement_time: serve.statement_timeout,
        stall_time: serve.stall_timeout,
        token_lifetime: serve.token_lifetime,
        runtime: Some(queries.handle().clone()),
        slots: serve.slots.map_or(Limits::default().slots, |slots| slots.get().into()),
        ..super::limits(&serve.resources)
    };
    let work = async {
        let gateway = super::open(Creation::IfNew, formats, limits).await?;
        start(&gateway, serve).await.and(gateway.close().await)
    };
    let outcome = work.await;
    queries.shutdown_background();
    outcome
}

async fn start(gateway: &Gateway, serve: Serve) -> Result<()> {
    let Serve { http, postgres, flight, tls_cert, tls_key, connections, private, user, .. } = serve;
    let options = ServerOptions {
        http: http.0,
        postgres: postgres.0,
        flight: flight.0,
        tls: tls_cert.zip(tls_key),
        connections: connections as usize,
    };
    let server = Server::bind(gateway.clone(), options).await?;
    match (private, server.urls()?.into_iter().find(|(protocol, _)| *protocol == "http")) {
        (true, None) => refuse!("--private needs --http"),
        (true, Some((_, url))) => {
            let session = super::session(gateway, user);
            session.confirm_login().await?;
            writeln!(io::stdout(), "{}", serde_json::json!({"url": url, "api_key": *server.private_key(&session)?}))?;
        }
        (false, Some((_, url))) if let Some(link) = server.setup_link().await? => {
            note!("Nobody can log in yet. To create the first administrator, open this within an hour:\n  {url}{link}")
        }
        (false, _) => {}
    }
    listen(server, private).await
}

/// Until a signal comes or, if it `has_parent`, standard input closes.
pub async fn listen(server: Server, has_parent: bool) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    server.urls()?.iter().for_each(|(protocol, url)| note!("{protocol}: listening on {url}"));
    note!("ready");
    let parent_left = async { tokio::task::spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink())).await };
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = parent_left, if has_parent => {}
        }
        note!("stopping");
    };
    server.run(stop).await
}
