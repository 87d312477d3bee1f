"""What the SDK asks of whoever runs the attempt: the daemon, or a test's stand-in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .follow_ups import FollowUp
    from .http import Request, Response


class Host(Protocol):
    def fact(self, name: str) -> Any:
        """Calls the function of this name in the WIT's `task` interface."""

    def log(self, level: int, message: str) -> None: ...
    def config(self, name: str) -> str | None: ...
    def secret(self, name: str) -> str | None: ...
    def get(self, key: str) -> str | None: ...
    def set(self, key: str, value: str, ttl_ms: int | None) -> None: ...
    def delete(self, key: str) -> None: ...
    def increment(self, key: str, by: int) -> None: ...
    def schedule(self, follow_up: FollowUp) -> None: ...
    def cancel(self, id: str) -> None: ...
    def publish(self, name: str, fields: dict[str, str]) -> None: ...
    def send(self, request: Request) -> Response: ...


running: Host | None = None


def current() -> Host:
    if running is None:
        raise RuntimeError(
            "no task is running. A module's top level runs at build time, so make this call inside `handle`; "
            "in a test, call `handle` through ondue.testing.Daemon.run"
        )
    return running
