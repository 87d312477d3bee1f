//! One request and response through `wasi:http`.

use std::time::{Duration, SystemTime};

use wasip2::clocks::monotonic_clock;
use wasip2::http::outgoing_handler;
use wasip2::http::types::{ErrorCode, Fields, IncomingResponse, Method, OutgoingBody, OutgoingRequest, Scheme};
use wasip2::io::poll::{Pollable, poll};
use wasip2::io::streams::{InputStream, StreamError};

use super::{Error, Request, Response};
use crate::Task;

const CHUNK_BYTES: u64 = 64 << 10;
/// A connection can serve another request only if its body was read to the end, so even a body that nobody needs is
/// read, for this long and up to this size. That is enough for the usual short acknowledgement or error page.
const BODY_PATIENCE: Duration = Duration::from_millis(250);
const BODY_START_BYTES: usize = 64 << 10;

pub fn send(request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Error> {
    read(&exchange(&request)?, whole_body)
}

pub fn send_for_status(request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Error> {
    read(&exchange(&request)?, |stream| Ok(start_of_body(stream)))
}

/// Returns once the response's status and headers have come.
fn exchange(request: &Request<Vec<u8>>) -> Result<IncomingResponse, Error> {
    let outgoing = outgoing(request)?;
    let body = outgoing.body().expect("taken once");
    let pending = outgoing_handler::handle(outgoing, None)?;
    // A server may answer before it has read everything, so only the response tells how it went.
    if write(&body, request.body()).is_ok() {
        _ = OutgoingBody::finish(body, None);
    } else {
        drop(body);
    }
    pending.subscribe().block();
    Ok(pending.get().expect("it is ready").expect("taken once")?)
}

fn outgoing(request: &Request<Vec<u8>>) -> Result<OutgoingRequest, Error> {
    let headers: Vec<_> =
        request.headers().iter().map(|(name, value)| (name.to_string(), value.as_bytes().to_vec())).collect();
    let outgoing = OutgoingRequest::new(
        Fields::from_list(&headers).map_err(|error| Error::Invalid(format!("a header: {error}")))?,
    );
    let uri = request.uri();
    let scheme = match uri.scheme_str() {
        Some("http") => Scheme::Http,
        Some("https") => Scheme::Https,
        _ => return Err(Error::Invalid("its URL is not http or https".into())),
    };
    let target = uri.query().map_or(uri.path().to_owned(), |query| format!("{}?{query}", uri.path()));
    (outgoing.set_method(&Method::Other(request.method().to_string())))
        .and_then(|()| outgoing.set_scheme(Some(&scheme)))
        .and_then(|()| outgoing.set_authority(uri.authority().map(|authority| authority.as_str())))
        .and_then(|()| outgoing.set_path_with_query(Some(&target)))
        .map_err(|()| Error::Invalid("the host refused its method or URL".into()))?;
    Ok(outgoing)
}

fn write(body: &OutgoingBody, mut bytes: &[u8]) -> Result<(), StreamError> {
    let stream = body.write().expect("taken once");
    while !bytes.is_empty() {
        match stream.check_write()? as usize {
            0 => stream.subscribe().block(),
            room => stream.write(bytes.split_off(..room.min(bytes.len())).unwrap_or_default())?,
        }
    }
    Ok(())
}

fn read(
    incoming: &IncomingResponse,
    read_body: impl FnOnce(&InputStream) -> Result<Vec<u8>, Error>,
) -> Result<Response<Vec<u8>>, Error> {
    let mut response = Response::builder().status(incoming.status());
    for (name, value) in incoming.headers().entries() {
        response = response.header(name, value);
    }
    let body = incoming.consume().expect("taken once");
    let bytes = read_body(&body.stream().expect("taken once"))?;
    response.body(bytes).map_err(|error| Error::Network(error.to_string()))
}

fn whole_body(stream: &InputStream) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    loop {
        match stream.blocking_read(CHUNK_BYTES) {
            Ok(chunk) => bytes.extend(chunk),
            Err(StreamError::Closed) => return Ok(bytes),
            Err(StreamError::LastOperationFailed(error)) => return Err(Error::Network(error.to_debug_string())),
        }
    }
}

fn start_of_body(stream: &InputStream) -> Vec<u8> {
    let (mut bytes, mut timer) = (Vec::new(), None);
    while bytes.len() < BODY_START_BYTES
        && let Ok(chunk) = stream.read(CHUNK_BYTES)
    {
        // `poll` returns the indexes of those that are ready, and the timer's is 0.
        if chunk.is_empty() && poll(&[timer.get_or_insert_with(body_timer), &stream.subscribe()]).contains(&0) {
            break;
        }
        bytes.extend(chunk);
    }
    bytes
}

/// Takes at most half of the attempt's remaining time, so that waiting for a body does not turn an answer into a
/// timeout.
fn body_timer() -> Pollable {
    let remaining = Task { param: () }.deadline().duration_since(SystemTime::now()).unwrap_or_default();
    monotonic_clock::subscribe_duration(BODY_PATIENCE.min(remaining / 2).as_nanos() as u64)
}

impl From<ErrorCode> for Error {
    fn from(code: ErrorCode) -> Self {
        match code {
            ErrorCode::HttpRequestDenied | ErrorCode::DestinationIpProhibited => Self::Denied,
            ErrorCode::HttpRequestMethodInvalid | ErrorCode::HttpRequestUriInvalid => Self::Invalid(code.to_string()),
            _ => Self::Network(code.to_string().replace("ErrorCode::", "")),
        }
    }
}
