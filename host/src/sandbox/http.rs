//! Outbound HTTP: what a guest's `wasi:http` request may reach, and what it is told when that fails.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use http::{Method, Request, Response};
use http_body_util::BodyExt;
use wasmtime_wasi_http::{Error, RequestOptions, WasiBody, WasiHttpHooks};

use super::Policy;
use super::connections::{self, LookupError, SharedBody, causes, is_shortage};
use super::origins::{Origin, Reach, is_public};
use super::output::Output;
use super::stop::Stop;
use crate::task::text::clip;

const MOST_BODY_BYTES: usize = 16 << 20;
const MOST_OPEN_REQUESTS: usize = 16;
/// With the limit on handles, this bounds what a guest can leave in bodies that it never sends.
const BODY_CHUNK_BYTES: usize = 16 << 10;
/// How often a request that has no file descriptor tries again.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(50);

type Pending<T> = Box<dyn Future<Output = Result<T, Error>> + Send>;

/// One attempt's way out.
pub struct Outbound {
    pub may_send: bool,
    pub policy: Arc<Policy>,
    pub output: Arc<Mutex<Output>>,
    pub stop: Arc<Stop>,
    pub traceparent: Option<String>,
    /// Each open request holds a clone.
    pub open: OnceLock<Arc<()>>,
}

impl Outbound {
    pub fn open_requests(&self) -> usize {
        self.open.get().map_or(0, |open| Arc::strong_count(open) - 1)
    }

    fn admit(&self, request: &Request<WasiBody>) -> Result<(Origin, Reach), (Error, String)> {
        let Some(origin) = Origin::of(request.uri()).filter(|_| request.method() != Method::CONNECT) else {
            return Err((
                Error::HttpRequestDenied,
                "HTTP denied: CONNECT, credentials in a URL and bad ports are never allowed".into(),
            ));
        };
        let Some(reach) = origin.reach(&self.policy.allow_http) else {
            return Err((Error::HttpRequestDenied, denial(&origin, "")));
        };
        if reach == Reach::PublicAddresses && origin.address().is_some_and(|address| !is_public(address)) {
            return Err((Error::DestinationIpProhibited, denial(&origin, NOT_PUBLIC)));
        }
        if self.open_requests() >= MOST_OPEN_REQUESTS {
            return Err((
                Error::ConnectionLimitReached,
                format!("an attempt may have {MOST_OPEN_REQUESTS} HTTP requests open at once"),
            ));
        }
        Ok((origin, reach))
    }
}

const NOT_PUBLIC: &str = " (a wildcard reaches only public addresses)";

fn denial(origin: &Origin, why: &str) -> String {
    let origin = origin.to_string();
    let origin = clip(&origin, 300);
    format!("HTTP to {origin} denied{why}: to allow it, add allow_http = [\"{origin}\"] to the manifest")
}

impl WasiHttpHooks for Outbound {
    fn send_request(
        &mut self,
        mut request: Request<WasiBody>,
        options: Option<RequestOptions>,
        _: Pending<()>,
    ) -> Pending<(Response<WasiBody>, Pending<()>)> {
        let output = self.output.clone();
        let refuse = move |(error, reason)| {
            output.lock().unwrap().refuse(reason);
            error
        };
        let (origin, reach) = match self.admit(&request) {
            Ok(admitted) => admitted,
            Err(refusal) => return Box::new(std::future::ready(Err(refuse(refusal)))),
        };
        if !self.may_send {
            let reason = format!("{} {} was not sent: pass --live to send it", request.method(), request.uri());
            return Box::new(std::future::ready(Err(refuse((Error::HttpRequestDenied, reason)))));
        }
        if let Some(Ok(traceparent)) = self.traceparent.as_deref().map(str::parse) {
            request.headers_mut().entry("traceparent").or_insert(traceparent);
        }
        let (open, stop) = (self.open.get_or_init(Arc::default).clone(), self.stop.clone());
        let request = request.map(|body| SharedBody::from(bounded(body, Error::HttpRequestBodySize, ())));
        // The store owns this future and the body, so both end with the attempt.
        Box::new(async move {
            let wait = options.and_then(|options| {
                Some(options.first_byte_timeout?.saturating_add(options.connect_timeout.unwrap_or_default()))
            });
            let response = loop {
                let response = connections::send(request.clone(), reach);
                let response = match wait {
                    Some(wait) => {
                        tokio::time::timeout(wait, response).await.map_err(|_| Error::ConnectionReadTimeout)?
                    }
                    None => response.await,
                };
                // A shortage of file descriptors is the daemon's, and must not cost the task an attempt.
                match response {
                    Err(error) if is_shortage(&error) => stop.pause_excused(SHORTAGE_PAUSE).await,
                    response => break response,
                }
            };
            let response = response.map_err(|error| refuse(explain(&error, &origin)))?;
            let response = response
                .map(|body| bounded(body.map_err(Error::from).boxed_unsync(), Error::HttpResponseBodySize, open));
            Ok((response, Box::new(std::future::ready(Ok(()))) as Pending<()>))
        })
    }

    fn p2_outgoing_body_chunk_size(&mut self) -> usize {
        BODY_CHUNK_BYTES
    }
}

/// `held` lives as long as the body.
fn bounded(body: WasiBody, too_large: fn(Option<u64>) -> Error, held: impl Send + 'static) -> WasiBody {
    let limited = http_body_util::Limited::new(body, MOST_BODY_BYTES).map_err(move |error| {
        let _held = &held;
        error.downcast().map_or_else(|_| too_large(Some(MOST_BODY_BYTES as u64)), |error| *error)
    });
    limited.boxed_unsync()
}

/// The code for the guest, and the whole cause for the log and the stored error.
fn explain(error: &hyper_util::client::legacy::Error, origin: &Origin) -> (Error, String) {
    let io_kind = causes(error).find_map(|cause| cause.downcast_ref::<std::io::Error>()).map(std::io::Error::kind);
    let code = match (causes(error).find_map(|cause| cause.downcast_ref::<LookupError>()), io_kind) {
        (Some(LookupError::NotPublic), _) => return (Error::DestinationIpProhibited, denial(origin, NOT_PUBLIC)),
        (Some(LookupError::Failed(_)), _) => Error::DnsError { rcode: None, info_code: None },
        (None, Some(std::io::ErrorKind::ConnectionRefused)) => Error::ConnectionRefused,
        (None, Some(std::io::ErrorKind::TimedOut)) => Error::ConnectionTimeout,
        (None, Some(std::io::ErrorKind::Other | std::io::ErrorKind::InvalidData)) if error.is_connect() => {
            Error::TlsProtocolError
        }
        _ if error.is_connect() => Error::DestinationUnavailable,
        _ => Error::ConnectionTerminated,
    };
    (code, format!("HTTP to {origin} failed: {}", causes(error).last().map_or(error.to_string(), ToString::to_string)))
}
