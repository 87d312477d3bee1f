"""One request and response through `wasi:http`. It can be imported only inside a component."""

from urllib.parse import urlsplit

from componentize_py_types import Err
from ondue_wit.imports import outgoing_handler, types
from ondue_wit.imports.wasi_io_streams import StreamError_Closed

from .http import Denied, Error, Invalid, NetworkError, Request, Response


def send(request: Request) -> Response:
    outgoing = _outgoing(request)
    body = outgoing.body()
    try:
        pending = outgoing_handler.handle(outgoing, None)
    except Err as error:
        with body:
            raise _failure(error.value) from None
    with pending:
        _write(body, request.body)
        with pending.subscribe() as ready:
            ready.block()
        answer = pending.get()
    assert answer is not None and not isinstance(answer, Err), "it is ready, and taken once"
    if isinstance(answer.value, Err):
        raise _failure(answer.value.value)
    with answer.value.value as incoming:
        return _read(incoming)


def _outgoing(request: Request) -> types.OutgoingRequest:
    url = urlsplit(request.url)
    try:
        headers = types.Fields.from_list([(name, value.encode()) for name, value in request.headers.items()])
    except Err as error:
        raise Invalid(f"a header is not valid: {_name(error.value)}") from None
    outgoing = types.OutgoingRequest(headers)
    try:
        outgoing.set_method(types.Method_Other(request.method))
        outgoing.set_scheme(types.Scheme_Https() if url.scheme == "https" else types.Scheme_Http())
        outgoing.set_authority(url.netloc)
        outgoing.set_path_with_query((url.path or "/") + (f"?{url.query}" if url.query else ""))
    except Err:
        with outgoing:
            raise Invalid("the method or the URL is not valid") from None
    return outgoing


def _write(body: types.OutgoingBody, content: bytes) -> None:
    """A server may answer before it has read everything, so only the response tells how it went."""
    try:
        with body.write() as stream:
            sent = 0
            while sent < len(content):
                if room := stream.check_write():
                    stream.write(content[sent : sent + room])
                    sent += room
                else:
                    with stream.subscribe() as ready:
                        ready.block()
    except Err:
        with body:
            return
    try:
        types.OutgoingBody.finish(body, None)
    except Err:
        return


def _read(incoming: types.IncomingResponse) -> Response:
    headers: dict[str, str] = {}
    with incoming.headers() as fields:
        for name, raw in fields.entries():
            value = raw.decode(errors="replace")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
    chunks = []
    with incoming.consume() as body, body.stream() as stream:
        try:
            while True:
                chunks.append(stream.blocking_read(64 << 10))
        except Err as end:
            if not isinstance(end.value, StreamError_Closed):
                with end.value.value as cause:
                    raise NetworkError(f"the request failed: {cause.to_debug_string()}") from None
    return Response(incoming.status(), b"".join(chunks), headers)


def _failure(code: object) -> Error:
    if isinstance(code, types.ErrorCode_HttpRequestDenied | types.ErrorCode_DestinationIpProhibited):
        return Denied("the request was denied")
    if isinstance(code, types.ErrorCode_HttpRequestMethodInvalid | types.ErrorCode_HttpRequestUriInvalid):
        return Invalid(f"the request is not valid: {_name(code)}")
    return NetworkError(f"the request failed: {_name(code)}")


def _name(case: object) -> str:
    return repr(case).partition("_")[2].removesuffix("()")
