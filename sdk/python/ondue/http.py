"""HTTP to the origins in the manifest's `allow_http`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from json import loads
from typing import Any
from urllib.parse import urlsplit

from ._host import current
from ._values import text, to_json


class Error(Exception):
    """A request that got no whole response. An error status is a response."""


class Denied(Error):
    """The manifest does not allow the origin, or the address that it leads to."""


class Invalid(Error):
    """The request cannot be sent as it is."""


class NetworkError(Error):
    """It may work another time."""


@dataclass(frozen=True)
class Request:
    """What `request` sent. Header names are in lower case."""

    method: str
    url: str
    headers: dict[str, str]
    body: bytes

    def json(self) -> Any:
        return loads(self.body)


@dataclass(frozen=True)
class Response:
    """Header names are in lower case, and a repeated header's values are joined with commas."""

    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        return loads(self.body)


def request(
    method: str, url: str, *, headers: Mapping[str, str] | None = None, body: bytes | str = b"", json: object = None
) -> Response:
    """Sends a request and reads the whole response, while the daemon runs other tasks. Redirects are not followed."""
    method, parts = text(method, "a method").upper(), urlsplit(text(url, "a URL"))
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise Invalid("the URL needs http:// or https:// and a host")
    sent = {text(name, "a header's name").lower(): text(value, name) for name, value in (headers or {}).items()}
    if json is not None:
        if body:
            raise ValueError("give `body` or `json`, not both")
        body = to_json(json)
        sent.setdefault("content-type", "application/json")
    content = body.encode() if isinstance(body, str) else bytes(memoryview(body))
    # Without it the body is sent in chunks, which some servers refuse.
    if content or method in ("POST", "PUT", "PATCH"):
        sent["content-length"] = str(len(content))
    return current().send(Request(method, url, sent, content))


def get(url: str, *, headers: Mapping[str, str] | None = None) -> Response:
    return request("GET", url, headers=headers)


def post(
    url: str, *, headers: Mapping[str, str] | None = None, body: bytes | str = b"", json: object = None
) -> Response:
    return request("POST", url, headers=headers, body=body, json=json)
