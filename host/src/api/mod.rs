//! The HTTP API and the dashboard: a thin face over the client.

mod crons;
mod dashboard;
mod extract;
mod health;
mod overview;
mod problem;
mod server;
mod tasks;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{ComponentsBuilder, Info, OpenApiBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::Queue;
use crate::daemon::Daemon;
use problem::Problem;

/// A caller would rather hear of an outage than wait through it.
const PATIENCE: Duration = Duration::from_secs(3);

struct Api {
    daemon: Arc<Daemon>,
    queues: Vec<Queue>,
    /// Digests have one length, so comparing them tells nothing of the token's.
    token_digest: [u8; 32],
    /// Bodies of many tasks that may be in memory at once.
    bulk_bodies: Arc<tokio::sync::Semaphore>,
    /// Calls that may wait for a task at once. A quarter of the connections is kept for other calls.
    waits: tokio::sync::Semaphore,
    scrape: health::LastScrape,
}

type Shared = State<Arc<Api>>;

/// Serves on a thread of its own, so that neither guests nor a flood of requests hold up the other.
pub fn start(address: &str, token: &str, daemon: Arc<Daemon>, queues: &[Queue]) -> anyhow::Result<()> {
    let listener =
        std::net::TcpListener::bind(address).with_context(|| format!("cannot listen on {address} (give host:port)"))?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    let api = Arc::new(Api {
        daemon,
        queues: queues.iter().map(|queue| queue.on_own_connection(Some(PATIENCE))).collect(),
        token_digest: Sha256::digest(token).into(),
        bulk_bodies: tokio::sync::Semaphore::new(4).into(),
        waits: tokio::sync::Semaphore::new(server::most_connections() / 4 * 3),
        scrape: health::LastScrape::default(),
    });
    std::thread::Builder::new().name("api".into()).spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        if let Err(error) = runtime.and_then(|runtime| runtime.block_on(server::serve(listener, router(api)))) {
            tracing::error!("the HTTP API has stopped: {error}");
        }
    })?;
    Ok(())
}

fn router(api: Arc<Api>) -> Router {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let document = OpenApiBuilder::new()
        .info(Info::new("ondue", env!("CARGO_PKG_VERSION")))
        .components(Some(ComponentsBuilder::new().security_scheme("token", bearer).schema_from::<Problem>().build()))
        .security(Some([SecurityRequirement::new("token", [""; 0])]));
    let (guarded, document) = OpenApiRouter::with_openapi(document.build())
        .routes(routes!(tasks::add, tasks::list))
        .routes(routes!(tasks::show, tasks::cancel))
        .routes(routes!(tasks::move_to))
        .routes(routes!(tasks::retry))
        .routes(routes!(tasks::delete))
        .routes(routes!(tasks::add_many))
        .routes(routes!(tasks::retry_many))
        .routes(routes!(tasks::delete_many))
        .routes(routes!(overview::queues))
        .routes(routes!(overview::stats))
        .routes(routes!(overview::daemons))
        .routes(routes!(overview::forecast))
        .routes(routes!(overview::lateness))
        .routes(routes!(overview::pause))
        .routes(routes!(overview::resume))
        .routes(routes!(overview::pause_intake))
        .routes(routes!(overview::resume_intake))
        .routes(routes!(crons::list))
        .routes(routes!(crons::set, crons::remove))
        .routes(routes!(crons::next))
        .split_for_parts();
    let known_parameters = Arc::new(extract::query_parameters(&document));
    guarded
        .route_layer(axum::middleware::from_fn_with_state(known_parameters, extract::refuse_unknown_parameters))
        .route("/openapi.json", get(async move || Json(document)))
        .method_not_allowed_fallback(async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this path does not take that method")
        })
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, "no such path: see /openapi.json"))
        .layer(axum::middleware::from_fn_with_state(api.clone(), authenticate))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(health::ready))
        .route("/metrics", get(health::metrics))
        .merge(dashboard::router())
        .with_state(api)
}

async fn authenticate(State(api): Shared, request: Request, next: Next) -> Response {
    let credentials =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let token = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    if token.is_some_and(|token| Sha256::digest(token).as_slice().ct_eq(&api.token_digest).into()) {
        return next.run(request).await;
    }
    let problem =
        Problem::new(StatusCode::UNAUTHORIZED, "send the daemon's ONDUE_TOKEN as Authorization: Bearer <token>");
    ([(header::WWW_AUTHENTICATE, "Bearer")], problem).into_response()
}
