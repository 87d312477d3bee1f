"""What the SDK asks of whoever runs the attempt: the daemon, or a test's stand-in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from .follow_ups import FollowUp
    from .http import Request, Response
    from .sql._transaction import Transaction

Dialect = Literal["postgres", "mysql"]
SqlValue = tuple[str, Any]
"""The name of a case of the WIT's `value`, and what it holds."""
SqlRows = tuple[list[str], list[list[SqlValue]], int, int | None]
"""The fields of the WIT's `rows`, in their order."""


class SqlError(Exception):
    """Its arguments are the message, the SQLSTATE, the number and the constraint of the WIT's `error`."""


class Host(Protocol):
    def fact(self, name: str) -> Any:
        """Calls the function of this name in the WIT's `task` interface."""

    def log(self, level: int, message: str) -> None: ...
    def config(self, name: str) -> str | None: ...
    def secret(self, name: str) -> str | None: ...
    def has_secret(self, name: str) -> bool: ...
    def get(self, key: str) -> str | None: ...
    def set(self, key: str, value: str, ttl_ms: int | None) -> None: ...
    def delete(self, key: str) -> None: ...
    def increment(self, key: str, by: int) -> None: ...
    def schedule(self, follow_up: FollowUp) -> None: ...
    def cancel(self, id: str) -> None: ...
    def publish(self, name: str, fields: dict[str, str]) -> None: ...
    def send(self, request: Request) -> Response: ...
    def databases(self) -> dict[str, Dialect]: ...
    def execute(self, database: str, statement: str, parameters: list[SqlValue]) -> SqlRows: ...


running: Host | None = None
transactions: dict[str, Transaction] = {}
"""The running attempt's, by the name of their database."""


def current() -> Host:
    if running is None:
        raise RuntimeError(
            "no task is running. A module's top level runs at build time, so make this call inside `handle`; "
            "in a test, call `handle` through ondue.testing.Daemon.run"
        )
    return running
