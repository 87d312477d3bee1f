//! The dashboard's files. They hold no data, so they need no token; the page sends one with each call.

use axum::Router;
use axum::http::header;
use axum::routing::get;
use include_dir::{Dir, include_dir};

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/api/dashboard");

/// Even if a task's text were ever taken for markup, it could run nothing and send nothing.
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.files().fold(Router::new(), |router, file| {
        let own_path = format!("/assets/{}", file.path().display());
        let (path, media_type) = match file.path().extension().and_then(|extension| extension.to_str()) {
            Some("html") => ("/", "text/html; charset=utf-8"),
            Some("css") => (own_path.as_str(), "text/css; charset=utf-8"),
            Some("js") => (own_path.as_str(), "text/javascript; charset=utf-8"),
            Some("svg") => (own_path.as_str(), "image/svg+xml"),
            _ => return router,
        };
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, file.contents())))
    })
}
