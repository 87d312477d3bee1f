//! HTTP to the origins in the manifest's `allow_http`. Any other `wasi:http` client works too.
//!
//! ```no_run
//! use ondue_sdk::http::{self, Request};
//!
//! # fn main() -> ondue_sdk::Result<()> {
//! let response = http::send(Request::post("https://api.example.com/ping").body("{}")?)?;
//! assert!(response.status().is_success());
//! # Ok(()) }
//! ```

mod failure;
#[cfg(target_family = "wasm")]
mod wasi;

use std::fmt;

pub use ::http::{HeaderMap, Method, Request, Response, StatusCode, Uri, header};
pub use failure::FinalStatuses;

#[cfg(not(target_family = "wasm"))]
use crate::testing::host::http as transport;
#[cfg(target_family = "wasm")]
use wasi as transport;

/// A request that got no whole response. An error status is a response.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The manifest does not allow the origin, or the address that it leads to.
    Denied,
    /// The request cannot be sent as it is.
    Invalid(String),
    /// It may work another time.
    Network(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied => f.write_str("the request was denied"),
            Self::Invalid(why) => write!(f, "the request is not valid: {why}"),
            Self::Network(why) => write!(f, "the request failed: {why}"),
        }
    }
}

impl std::error::Error for Error {}

/// Sends a request and reads the whole response, while the daemon runs other tasks. Redirects are not followed.
pub fn send(request: Request<impl Into<Vec<u8>>>) -> Result<Response<Vec<u8>>, Error> {
    transport::send(prepare(request)?)
}

/// Like [`send`], for a request whose answer is its status. A body that is cut short, is huge or never ends is no
/// error: the response holds as much of the body's start as came promptly, to explain a failure with.
///
/// If a header of the request is marked as sensitive, the body is left empty. A server may quote that header, and the
/// daemon cannot mask a secret that has been cut or encoded.
pub fn send_for_status(request: Request<impl Into<Vec<u8>>>) -> Result<Response<Vec<u8>>, Error> {
    let has_secret = request.headers().values().any(header::HeaderValue::is_sensitive);
    let response = transport::send_for_status(prepare(request)?)?;
    Ok(if has_secret { response.map(|_| Vec::new()) } else { response })
}

fn prepare(request: Request<impl Into<Vec<u8>>>) -> Result<Request<Vec<u8>>, Error> {
    let (mut parts, body) = request.into_parts();
    let body = body.into();
    if parts.uri.scheme().is_none() || parts.uri.authority().is_none() {
        return Err(Error::Invalid("its URL needs a scheme and a host".into()));
    }
    // Without it the body is sent in chunks, which some servers refuse.
    if !body.is_empty() || [Method::POST, Method::PUT, Method::PATCH].contains(&parts.method) {
        parts.headers.insert(header::CONTENT_LENGTH, body.len().into());
    }
    Ok(Request::from_parts(parts, body))
}
