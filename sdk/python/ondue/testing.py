"""Running a handler in a plain test, with no Wasm, Redis, database or network."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from . import _param, _run, http, sql
from ._errors import Refused
from ._host import Dialect, SqlRows, SqlValue
from ._testing_sql import Answer, Statement, Transaction
from ._values import EPOCH, millis, to_json
from .follow_ups import FollowUp

__all__ = ["Answer", "Daemon", "Statement"]


@dataclass(kw_only=True)
class Daemon:
    """Stands in for the daemon, and grants everything. Set its fields, call `run`, and read them."""

    id: str = "test-task"
    queue: str = "ondue"
    executor: str = "test"
    group: str | None = None
    attempt: int = 1
    max_attempts: int = 36
    first_due: datetime = field(default_factory=lambda: datetime.now(UTC))
    deadline: datetime = field(default_factory=lambda: datetime.now(UTC) + timedelta(seconds=30))
    idempotency_key: str = "test-key"
    message: str | None = None

    config: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    replies: list[http.Response | http.Error] = field(default_factory=list)
    """Each request takes the next. With none left it meets a network error."""
    requests: list[http.Request] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    databases: dict[str, Dialect] = field(default_factory=lambda: {"test": "postgres"})
    answers: list[Answer | sql.Error] = field(default_factory=list)
    """Each statement takes the next, except those for savepoints. With none left it raises `AssertionError`."""
    statements: list[Statement] = field(default_factory=list)

    state: dict[str, str] = field(default_factory=dict)
    """This and the rest change only when an attempt is done. Nothing expires here."""
    scheduled: list[FollowUp] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)
    published: list[tuple[str, dict[str, str]]] = field(default_factory=list)
    committed: list[Statement] = field(default_factory=list)
    """The statements that succeeded and were not rolled back."""

    def reply(self, status: int, body: bytes | str = b"") -> Self:
        """Adds a canned response."""
        self.replies.append(http.Response(status, body.encode() if isinstance(body, str) else body))
        return self

    def answer(
        self,
        *rows: dict[str, object],
        count: int | None = None,
        last_insert_id: int | None = None,
        columns: Sequence[str] | None = None,
    ) -> Self:
        """Adds a canned answer to a statement: the rows that a query finds, or the `count` of rows that it changes."""
        self.answers.append(Answer(rows, count, last_insert_id, columns))
        return self

    def refuse(self, sqlstate: str, message: str = "refused by the test") -> Self:
        """Adds a canned SQL error."""
        self.answers.append(sql.Error(message, sqlstate))
        return self

    def run(self, handler: _run.Handler, param: object = None) -> Any:
        """Makes one attempt. Returns the result, read back from its JSON, or raises `Retry`, `Snooze` or `Fail`."""
        host, root, capture = _Attempt(self), logging.getLogger(), _run.LogHandler()
        level = root.level
        root.setLevel(logging.DEBUG)
        root.addHandler(capture)
        try:
            result = _run.attempt(host, handler, _param.kind_of(handler), to_json(param))
        finally:
            root.removeHandler(capture)
            root.setLevel(level)
        self.committed += [statement for each in host.transactions.values() for statement in each.commit()]
        self.state = host.state
        self.scheduled += host.scheduled
        self.cancelled += host.cancelled
        self.published += host.published
        return None if result is None else json.loads(result)


class _Attempt:
    """The `Host` of one run, which holds its effects back."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.state = dict(daemon.state)
        self.scheduled: list[FollowUp] = []
        self.cancelled: list[str] = []
        self.published: list[tuple[str, dict[str, str]]] = []
        self.transactions = {
            name: Transaction(dialect, daemon.answers, daemon.statements) for name, dialect in daemon.databases.items()
        }

    def fact(self, name: str) -> Any:
        value = getattr(self.daemon, name.removesuffix("_ms"))
        return millis(value - EPOCH) if isinstance(value, datetime) else value

    def log(self, level: int, message: str) -> None:
        self.daemon.logs.append(message)

    def config(self, name: str) -> str | None:
        return self.daemon.config.get(name)

    def secret(self, name: str) -> str | None:
        return self.daemon.secrets.get(name)

    def has_secret(self, name: str) -> bool:
        return any(f"{known}/".startswith(f"{name}/") for known in self.daemon.secrets)

    def get(self, key: str) -> str | None:
        return self.state.get(key)

    def set(self, key: str, value: str, ttl_ms: int | None) -> None:
        self.state[key] = value

    def delete(self, key: str) -> None:
        self.state.pop(key, None)

    def increment(self, key: str, by: int) -> None:
        value = self.state.get(key, "0")
        if not re.fullmatch("-?[0-9]+", value) or not -(2**63) <= int(value) + by < 2**63:
            raise Refused(f"the state key {key!r} is not an integer, or would overflow")
        self.state[key] = str(int(value) + by)

    def schedule(self, follow_up: FollowUp) -> None:
        self.scheduled.append(follow_up)

    def cancel(self, id: str) -> None:
        self.cancelled.append(id)

    def publish(self, name: str, fields: dict[str, str]) -> None:
        self.published.append((name, fields))

    def send(self, request: http.Request) -> http.Response:
        self.daemon.requests.append(request)
        reply = self.daemon.replies.pop(0) if self.daemon.replies else http.NetworkError("the test has no reply left")
        if isinstance(reply, http.Error):
            raise reply
        return reply

    def databases(self) -> dict[str, Dialect]:
        return self.daemon.databases

    def execute(self, database: str, statement: str, parameters: list[SqlValue]) -> SqlRows:
        return self.transactions[database].execute(database, statement, parameters)
