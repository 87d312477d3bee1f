"""The databases of `ondue.testing.Daemon`, which give canned answers and keep track of what would be committed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from . import sql
from ._errors import Retry
from ._host import Dialect, SqlError, SqlRows, SqlValue
from .sql._transaction import MYSQL_SETTINGS
from .sql._values import read_row, write

_SAVEPOINT = re.compile(r"\s*(SAVEPOINT|RELEASE|ROLLBACK\s+TO)\s+(?:SAVEPOINT\s+)?(\S+?)[\s;]*", re.IGNORECASE)
_ENDS_TRANSACTION = re.compile(r"\s*(?:BEGIN|START\s+TRANSACTION|COMMIT|ROLLBACK)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Statement:
    """`text` is as the server would get it, with `$1` or `?` for each of the `parameters`."""

    database: str
    text: str
    parameters: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Answer:
    """Each row is a dict from a column's name to its value. `count` is by default the number of rows."""

    rows: Sequence[dict[str, object]] = ()
    count: int | None = None
    last_insert_id: int | None = None
    columns: Sequence[str] | None = None
    """Needed only for a query that finds no rows, if the code looks for its columns by name, as SQLAlchemy does."""


@dataclass
class Transaction:
    """One attempt's statements on one database."""

    dialect: Dialect
    answers: list[Answer | sql.Error]
    sent: list[Statement]
    kept: list[Statement] = field(default_factory=list)
    savepoints: list[tuple[str, int]] = field(default_factory=list)
    is_aborted: bool = False

    def execute(self, database: str, text: str, parameters: list[SqlValue]) -> SqlRows:
        savepoint = _SAVEPOINT.fullmatch(text)
        verb = savepoint[1].split()[0].upper() if savepoint else None
        if self.is_aborted and verb != "ROLLBACK":
            raise SqlError("an earlier error has aborted the transaction", "25P02", None, None)
        if savepoint:
            self._move_savepoints(verb, savepoint[2])
            return [], [], 0, None
        if _ENDS_TRANSACTION.match(text):
            raise SqlError("only the daemon may begin or end the transaction", "25000", None, None)
        if text == MYSQL_SETTINGS:
            return self._rows(Answer([{"version": "8.4.0", "database": database, "sql_mode": "", "casing": 0}]))

        statement = Statement(database, text, read_row(parameters))
        self.sent.append(statement)
        if not self.answers:
            raise AssertionError(f"the test has no answer left for: {text}")
        answer = self.answers.pop(0)
        if isinstance(answer, sql.Error):
            self.is_aborted = self.dialect == "postgres"
            raise SqlError(answer.message, answer.sqlstate or "XX000", answer.number, answer.constraint)
        self.kept.append(statement)
        return self._rows(answer)

    def commit(self) -> list[Statement]:
        if self.is_aborted:
            raise Retry("the handler returned after an SQL error that it did not roll back")
        return self.kept

    def _rows(self, answer: Answer) -> SqlRows:
        if answer.columns is not None or answer.rows:
            columns = list(answer.columns or answer.rows[0])
        else:
            columns = ["?column?"] if answer.count is None and answer.last_insert_id is None else []
        rows = [[write(row[column], self.dialect) for column in columns] for row in answer.rows]
        return columns, rows, len(rows) if answer.count is None else answer.count, answer.last_insert_id

    def _move_savepoints(self, verb: str | None, name: str) -> None:
        if verb == "SAVEPOINT":
            self.savepoints.append((name, len(self.kept)))
            return
        at = max((at for at, (known, _) in enumerate(self.savepoints) if known == name), default=None)
        if at is None:
            self.is_aborted = self.dialect == "postgres"
            raise SqlError(f"no savepoint is named {name}", "3B001", None, None)
        if verb == "RELEASE":
            del self.savepoints[at:]
        else:
            del self.kept[self.savepoints[at][1] :], self.savepoints[at + 1 :]
            self.is_aborted = False
