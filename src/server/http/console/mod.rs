//! The web console: its files, and the calls that only it makes. They are not part of the API.

mod login;
mod table;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::http::header::{self, HeaderValue};
use axum::routing::{get, post};
pub use login::{GUARD_HEADER, Setup, session};
use serde::Deserialize;
use serde_json::json as object;

use super::{Answer, Call, answer, json, results, sql};
use crate::identity::TokenScope::Everything;
use crate::server::Shared;
use crate::wire::{Encoding, Problem};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    form-action 'self'; frame-ancestors 'none'; base-uri 'none'; require-trusted-types-for 'script'";
const MEDIA_TYPES: [(&str, &str); 4] = [
    (".html", "text/html; charset=utf-8"),
    (".js", "text/javascript; charset=utf-8"),
    (".css", "text/css; charset=utf-8"),
    (".svg", "image/svg+xml"),
];

#[derive(rust_embed::Embed)]
#[folder = "console/"]
struct Files;

pub fn router() -> Router<Arc<Shared>> {
    Router::new()
        .route("/", get(async || file("index.html")))
        .route("/console/assets/{*path}", get(async |Path(path): Path<String>| file(&path)))
        .route("/console/login", post(login::log_in))
        .route("/console/logout", post(login::log_out))
        .route("/console/setup", post(login::set_up))
        .route("/console/me", post(async |call: Call| json(&call.session(Everything).await?.profile().await?)))
        .route("/console/query", post(query))
        .route("/console/csv", post(csv))
        .route("/console/preview", post(preview))
        .route("/console/uploads", post(upload))
        .route("/console/uploads/{id}/table", post(load))
        .route("/console/uploads/{id}/discard", post(discard))
}

fn file(path: &str) -> Answer {
    let media_type = MEDIA_TYPES.iter().find(|(ending, _)| path.ends_with(ending));
    let ((_, media_type), file) = media_type
        .zip(Files::get(path))
        .ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, "the console has no such file"))?;
    let mut response = answer(media_type, file.data);
    let headers = [(header::CONTENT_SECURITY_POLICY, POLICY), (header::REFERRER_POLICY, "no-referrer")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Ok(response)
}

async fn query(mut call: Call) -> Answer {
    json(&table::start_of(sql::outcome(&mut call).await?).await?)
}

async fn csv(mut call: Call) -> Answer {
    let outcome = sql::outcome(&mut call).await?;
    results::send(&call, outcome, Encoding::Csv).await
}

async fn preview(mut call: Call) -> Answer {
    #[derive(Deserialize)]
    struct Wanted {
        table: String,
        user: String,
    }
    let (session, Wanted { table, user }) = (call.session(Everything).await?, call.parsed().await?);
    json(&table::start_of(session.preview(&table, &user).await?).await?)
}

async fn upload(call: Call) -> Answer {
    #[derive(Deserialize)]
    struct File {
        name: String,
    }
    let (session, File { name }) = (call.session(Everything).await?, call.query()?);
    json(&session.upload(&name, call.blocking_body()).await?)
}

async fn load(Path(id): Path<String>, mut call: Call) -> Answer {
    #[derive(Deserialize)]
    struct Wanted {
        table: String,
        columns: BTreeMap<String, String>,
        #[serde(default)]
        grant_tokenize: bool,
    }
    let (session, Wanted { table, columns, grant_tokenize }) = (call.session(Everything).await?, call.parsed().await?);
    json(&object!({"rows": session.load_upload(&id, &table, columns, grant_tokenize).await?}))
}

async fn discard(Path(id): Path<String>, call: Call) -> Answer {
    call.session(Everything).await?.discard_upload(&id)?;
    json(&object!({}))
}
