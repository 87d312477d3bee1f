"""The attempt's one transaction on a database, and the savepoints that let each connection undo its own part of it."""

import re
from dataclasses import dataclass

from .. import _host
from .._host import Dialect, SqlRows, SqlValue
from ._errors import Error, NotSupportedError, ProgrammingError, classify

SAVEPOINT_PREFIX = "ondue_py_"
MYSQL_SETTINGS = "SELECT VERSION(), DATABASE(), @@sql_mode, @@lower_case_table_names"
"""What SQLAlchemy must know before it can write a statement. It is here so that the tests' stand-in can answer it."""

_SELECT = re.compile(r"\s*SELECT\b", re.IGNORECASE)
_LOCKS_OR_STORES = re.compile(r"\b(?:FOR|LOCK|INTO)\b", re.IGNORECASE)
_BEFORE_BRACKET = re.compile(r"""(\w+|["`])\s*\(""")
_HARMLESS_WORDS = """
    select from join on using where having by as and or not in exists any all over when then else union
    count sum min max avg coalesce cast lower upper now
"""
_HARMLESS = frozenset(_HARMLESS_WORDS.split())


def _only_reads(statement: str) -> bool:
    """Errs towards no: a function that is not known here may write."""
    return (
        _SELECT.match(statement) is not None
        and _LOCKS_OR_STORES.search(statement) is None
        and all(word.lower() in _HARMLESS for word in _BEFORE_BRACKET.findall(statement))
    )


@dataclass(eq=False)
class Work:
    """What one connection has run since it last committed or rolled back."""

    transaction: "Transaction"
    needs_commit: bool
    """Whether it is undone if it is still open when the handler returns."""
    savepoint: str = ""
    changes_before: int = 0
    """The transaction's `changes` when the savepoint was made."""
    changes: int = 0
    is_open: bool = True


class Transaction:
    def __init__(self, database: str, dialect: Dialect) -> None:
        self.database = database
        self.dialect = dialect
        self._savepoints: list[Work] = []
        self._changes = 0
        """How many statements that may have changed or locked something are in effect."""
        self._last_failed = False
        self._failed_rollback: Error | None = None

    def execute(self, statement: str, values: list[SqlValue], work: Work | None) -> SqlRows:
        """Without `work`, nothing can undo the statement, and it needs no savepoint."""
        self._release_unused()
        if work is not None and not work.changes and (work not in self._savepoints or self._is_overtaken(work)):
            self._make_savepoint(work)
        changed = True
        try:
            rows = self.send(statement, values)
            changed = not _only_reads(statement)
            return rows
        finally:
            self._changes += changed
            if work is not None:
                work.changes += changed

    def commit(self, work: Work) -> None:
        if self._last_failed and self.dialect == "postgres":
            # If the error has aborted the transaction, this raises, as the work cannot be kept.
            self.send("SELECT 1", [])
        work.is_open = False

    def rollback(self, work: Work) -> None:
        work.is_open = False
        is_latest = self._savepoints[-1:] == [work]
        if not work.changes and (self._is_overtaken(work) or not is_latest):
            return
        try:
            if self._is_overtaken(work) or work not in self._savepoints:
                raise NotSupportedError(
                    "cannot roll back, because that would also undo what another connection has done since. "
                    "Commit or roll back one connection before writing on the next"
                )
            self.send(f"ROLLBACK TO SAVEPOINT {work.savepoint}", [])
        except Error as error:
            self._failed_rollback = error
            raise
        del self._savepoints[self._savepoints.index(work) + 1 :]
        self._changes = work.changes_before

    def finish(self) -> None:
        """Called when the handler has returned. Raises if the daemon would commit what the handler meant to undo."""
        for work in self._savepoints[::-1]:
            if work.is_open and work.needs_commit and work.changes:
                self.rollback(work)
        if self._failed_rollback is not None:
            raise self._failed_rollback

    def send(self, statement: str, values: list[SqlValue]) -> SqlRows:
        try:
            rows = _host.current().execute(self.database, statement, values)
        except _host.SqlError as error:
            self._last_failed = True
            raise classify(*error.args) from None
        self._last_failed = False
        return rows

    def _is_overtaken(self, work: Work) -> bool:
        return self._changes != work.changes_before + work.changes

    def _make_savepoint(self, work: Work) -> None:
        name = f"{SAVEPOINT_PREFIX}{len(self._savepoints)}"
        self.send(f"SAVEPOINT {name}", [])
        # An earlier savepoint of the same work stays on the server, and is of no more use.
        self._savepoints = [
            Work(self, False, work.savepoint, is_open=False) if each is work else each for each in self._savepoints
        ]
        work.savepoint, work.changes_before = name, self._changes
        self._savepoints.append(work)

    def _release_unused(self) -> None:
        """Left until the next statement, which most attempts never send. PostgreSQL holds a lock for each savepoint."""
        kept = len(self._savepoints)
        while kept and not self._savepoints[kept - 1].is_open:
            kept -= 1
        if kept < len(self._savepoints) and not self._last_failed:
            self.send(f"RELEASE SAVEPOINT {self._savepoints[kept].savepoint}", [])
            del self._savepoints[kept:]


def current(database: str | None) -> Transaction:
    """The running attempt's transaction on this database, or on the manifest's only one."""
    granted = _host.current().databases()
    if database is None and len(granted) == 1:
        [database] = granted
    if database is None or database not in granted:
        raise ProgrammingError(_why_not_found(database, list(granted)), "3D000")
    if database not in _host.transactions:
        _host.transactions[database] = Transaction(database, granted[database])
    return _host.transactions[database]


def _why_not_found(database: str | None, granted: list[str]) -> str:
    if not granted:
        return f"the manifest grants no database. Add [databases.{database or 'NAME'}] with its url"
    if database is None:
        return f"the manifest has several databases, so name one of them: {', '.join(granted)}"
    return f"the manifest has no [databases.{database}]. It has {', '.join(granted)}"
