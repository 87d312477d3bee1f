//! One request and response through `wasi:http`.

use wasip2::http::outgoing_handler;
use wasip2::http::types::{ErrorCode, Fields, IncomingResponse, Method, OutgoingBody, OutgoingRequest, Scheme};
use wasip2::io::streams::StreamError;

use super::{Error, Request, Response};

pub fn send(request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Error> {
    let outgoing = outgoing(&request)?;
    let body = outgoing.body().expect("taken once");
    let pending = outgoing_handler::handle(outgoing, None)?;
    // A server may answer before it has read everything, so only the response tells how it went.
    if write(&body, request.body()).is_ok() {
        _ = OutgoingBody::finish(body, None);
    } else {
        drop(body);
    }
    pending.subscribe().block();
    read(&pending.get().expect("it is ready").expect("taken once")?)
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

fn read(incoming: &IncomingResponse) -> Result<Response<Vec<u8>>, Error> {
    let mut response = Response::builder().status(incoming.status());
    for (name, value) in incoming.headers().entries() {
        response = response.header(name, value);
    }
    let body = incoming.consume().expect("taken once");
    let stream = body.stream().expect("taken once");
    let mut bytes = Vec::new();
    loop {
        match stream.blocking_read(64 << 10) {
            Ok(chunk) => bytes.extend(chunk),
            Err(StreamError::Closed) => return response.body(bytes).map_err(|error| Error::Network(error.to_string())),
            Err(StreamError::LastOperationFailed(error)) => return Err(Error::Network(error.to_debug_string())),
        }
    }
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
