"""The real daemon as a `Host`. It can be imported only inside a component."""

import logging
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar, TypeVarTuple, get_args

from componentize_py_types import Err
from ondue_wit.imports import config, follow_ups, log, ondue_executor_streams, sql, state, task

from . import _wasi_http
from ._errors import Refused
from ._host import Dialect, SqlError, SqlRows, SqlValue
from ._values import EPOCH, millis
from .follow_ups import FollowUp
from .http import Request, Response

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

_LEVELS = (
    (logging.ERROR, log.Level.ERROR),
    (logging.WARNING, log.Level.WARN),
    (logging.INFO, log.Level.INFO),
    (logging.DEBUG, log.Level.DEBUG),
)
_SQL_CASES = {kind: kind.__name__.removeprefix("Value_").lower() for kind in get_args(sql.Value)}
_SQL_KINDS = {case: kind for kind, case in _SQL_CASES.items()}


def _ask(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    try:
        return function(*arguments)
    except Err as error:
        raise Refused(error.value) from None


class WasmHost:
    def fact(self, name: str) -> Any:
        return getattr(task, name)()

    def log(self, level: int, message: str) -> None:
        log.write(next((ours for least, ours in _LEVELS if level >= least), log.Level.TRACE), message)

    def config(self, name: str) -> str | None:
        return config.get(name)

    def secret(self, name: str) -> str | None:
        return config.secret(name)

    def has_secret(self, name: str) -> bool:
        return config.has_secret(name)

    def get(self, key: str) -> str | None:
        return _ask(state.get, key)

    def set(self, key: str, value: str, ttl_ms: int | None) -> None:
        _ask(state.set, key, value, ttl_ms)

    def delete(self, key: str) -> None:
        _ask(state.delete, key)

    def increment(self, key: str, by: int) -> None:
        _ask(state.increment, key, by)

    def schedule(self, follow_up: FollowUp) -> None:
        due: follow_ups.Due
        if isinstance(follow_up.due, datetime):
            due = follow_ups.Due_AtMs(millis(follow_up.due - EPOCH))
        else:
            due = follow_ups.Due_InMs(millis(follow_up.due))
        expires = None if follow_up.expires is None else millis(follow_up.expires)
        _ask(
            follow_ups.schedule,
            follow_ups.FollowUp(follow_up.executor, follow_up.raw_param, due, follow_up.id, follow_up.group, expires),
        )

    def cancel(self, id: str) -> None:
        _ask(follow_ups.cancel, id)

    def publish(self, name: str, fields: dict[str, str]) -> None:
        _ask(ondue_executor_streams.publish, name, list(fields.items()))

    def send(self, request: Request) -> Response:
        return _wasi_http.send(request)

    def databases(self) -> dict[str, Dialect]:
        return {each.name: "mysql" if each.dialect is sql.Dialect.MYSQL else "postgres" for each in sql.databases()}

    def execute(self, database: str, statement: str, parameters: list[SqlValue]) -> SqlRows:
        values = [sql.Value_Null() if case == "null" else _SQL_KINDS[case](value) for case, value in parameters]
        try:
            answer = sql.execute(database, statement, values)
        except Err as refusal:
            error = refusal.value
            raise SqlError(error.message, error.sqlstate, error.number, error.constraint) from None
        rows = [[(_SQL_CASES[type(cell)], getattr(cell, "value", None)) for cell in row] for row in answer.rows]
        return answer.columns, rows, answer.count, answer.last_insert_id
