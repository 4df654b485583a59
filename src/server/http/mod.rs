//! The HTTP API, and its OpenAPI document.

mod call;
mod console;
mod convert;
mod json_values;
mod loads;
mod results;
mod sql;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{self, HeaderValue};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use call::Call;
pub use console::Setup;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde::{Deserialize, Serialize};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{self, ContentBuilder, Ref, ResponseBuilder};
use utoipa::{IntoParams, OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Shared;
use crate::identity::TokenScope;
use crate::wire::Problem;

const JSON: &str = "application/json";
const PROBLEM: &str = "application/problem+json";

type Answer<T = Response> = Result<T, Problem>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Cloakroom", description = "Tokenizes values, and answers SQL under each user's policy."),
    components(schemas(Problem)),
    security(("password" = []), ("bearer" = []))
)]
struct Document;

pub fn router(shared: &Arc<Shared>) -> crate::Result<Router> {
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(convert::tokenize))
        .routes(routes!(convert::detokenize))
        .routes(routes!(sql::run))
        .routes(routes!(sql::describe))
        .routes(routes!(sql::plan))
        .routes(routes!(sql::read))
        .routes(routes!(loads::begin))
        .routes(routes!(loads::write_part))
        .routes(routes!(loads::commit))
        .routes(routes!(check))
        .routes(routes!(log_in))
        .routes(routes!(health))
        .routes(routes!(metrics))
        .split_for_parts();
    add_what_is_shared(&mut document);
    let document = document.to_json()?;
    Ok(router
        .route("/openapi.json", get(move || std::future::ready(answer(JSON, document.clone()))))
        .merge(console::router())
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, "there is no such path; /openapi.json lists them"))
        .method_not_allowed_fallback(async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method")
        })
        .layer(axum::middleware::from_fn(without_login_box))
        .with_state(Arc::clone(shared)))
}

/// A challenge would make the browser open its own box for a password, over the console's.
async fn without_login_box(request: Request, next: Next) -> Response {
    let is_console = request.headers().contains_key(console::GUARD_HEADER);
    let mut response = next.run(request).await;
    if is_console {
        response.headers_mut().remove(header::WWW_AUTHENTICATE);
    }
    response
}

fn add_what_is_shared(document: &mut openapi::OpenApi) {
    let components = document.components.get_or_insert_default();
    for (name, scheme) in [("password", HttpAuthScheme::Basic), ("bearer", HttpAuthScheme::Bearer)] {
        components.add_security_scheme(name, SecurityScheme::Http(Http::new(scheme)));
    }
    let problem = ContentBuilder::new().schema(Some(Ref::from_schema_name("Problem"))).build();
    let problem = ResponseBuilder::new().description("An error").content(PROBLEM, problem).build();
    for operation in document.paths.paths.values_mut().flat_map(|path| path.get.iter_mut().chain(&mut path.post)) {
        operation.responses.responses.insert("default".into(), problem.clone().into());
    }
}

/// Answers hold clear values, so no cache may keep one, and no browser may take one for a page.
fn answer(media_type: &'static str, body: impl Into<axum::body::Body>) -> Response {
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let mut response = Response::new(body.into());
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn json(content: &impl Serialize) -> Answer {
    Ok(answer(JSON, serde_json::to_vec(content).map_err(crate::Error::from)?))
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = answer(PROBLEM, Json(&self).into_response().into_body());
        *response.status_mut() = StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_REQUEST);
        response
            .headers_mut()
            .extend(self.retry_after.map(|seconds| (header::RETRY_AFTER, HeaderValue::from(seconds))));
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge =
                HeaderValue::from_static(r#"Basic realm="cloakroom", charset="UTF-8", Bearer realm="cloakroom""#);
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct LoginOptions {
    /// `tokenize` gives a token that is good only for tokenizing and detokenizing.
    #[param(inline)]
    scope: Option<Scope>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Scope {
    Tokenize,
}

#[derive(Serialize, ToSchema)]
struct BearerToken {
    token: String,
    /// In seconds.
    expires_in: u64,
}

/// Exchange a password or an API key for a short-lived bearer token
#[utoipa::path(post, path = "/v1/login", params(LoginOptions), responses((status = 200, description = "The token", body = BearerToken)))]
async fn log_in(call: Call) -> Answer {
    let scope = call.query::<LoginOptions>()?.scope.map_or(TokenScope::Everything, |_| TokenScope::Conversions);
    let token = call.shared.log_in(call.header(header::AUTHORIZATION), scope, &call.peer).await?;
    json(&BearerToken { token, expires_in: call.shared.gateway.runner().limits.token_lifetime.as_secs() })
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"user": "ana", "resource": "vpn"}))]
struct Question {
    /// By default, whoever asks.
    user: Option<String>,
    resource: String,
}

#[derive(Serialize, ToSchema)]
struct Verdict {
    allowed: bool,
}

/// Whether a user may use a resource
#[utoipa::path(post, path = "/v1/check", request_body = Question, responses((status = 200, description = "The answer", body = Verdict)))]
async fn check(mut call: Call) -> Answer {
    let session = call.session(TokenScope::Everything).await?;
    let Question { user, resource } = call.parsed().await?;
    json(&Verdict { allowed: session.check(user.as_deref(), &resource).await? })
}

/// Whether the catalog can be read, and the audit log written
#[utoipa::path(get, path = "/healthz", security(()), responses((status = 200, description = "Healthy", body = String, content_type = "text/plain")))]
async fn health(State(shared): State<Arc<Shared>>) -> Answer {
    shared.gateway.0.log.check()?;
    shared.gateway.0.services.tables.catalog.state().await?;
    Ok(answer("text/plain", "ok\n"))
}

/// Counters for Prometheus
#[utoipa::path(get, path = "/metrics", security(()), responses((status = 200, description = "The counters", body = String, content_type = "application/openmetrics-text")))]
async fn metrics(State(shared): State<Arc<Shared>>) -> Answer {
    let (mut registry, mut text) = (Registry::with_prefix("cloakroom"), String::new());
    shared.gateway.0.log.metrics.register(&mut registry);
    let gauges = [
        ("connections", "Open connections", shared.most_connections - shared.places.available_permits()),
        ("query_memory_bytes", "Memory that sorts, joins and groupings hold", shared.gateway.runner().memory_in_use()),
    ];
    for (name, help, value) in gauges {
        let gauge: Gauge = Gauge::default();
        gauge.set(value as i64);
        registry.register(name, help, gauge);
    }
    let [ages, failing, running, waiting]: [Family<[(&str, String); 1], Gauge>; 4] = Default::default();
    let (services, now) = (&shared.gateway.0.services, chrono::Utc::now().timestamp());
    // The library writes a label's value as it is.
    let label = |name, value: &str| [(name, value.replace('\\', "\\\\").replace('"', "\\\""))];
    for source in services.tables.catalog.last_seen().sources.values().filter(|source| source.max_staleness.is_some()) {
        ages.get_or_create(&label("source", &source.name)).set(now - source.synced.unwrap_or(0));
        failing.get_or_create(&label("source", &source.name)).set(source.failure.is_some().into());
    }
    for job in services.jobs.list() {
        if job.is_waiting { &waiting } else { &running }.get_or_create(&label("queue", &job.queue)).inc();
    }
    registry.register("sync_age_seconds", "Since a source was last known to be current", ages);
    registry.register("sync_failing", "Whether the last read of a source failed", failing);
    registry.register("jobs_running", "Jobs that run in a queue", running);
    registry.register("jobs_waiting", "Jobs that wait in a queue", waiting);
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|error| crate::Error::Io(std::io::Error::other(error)))?;
    Ok(answer("application/openmetrics-text; version=1.0.0; charset=utf-8", text))
}
