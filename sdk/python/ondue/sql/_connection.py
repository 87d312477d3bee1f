"""PEP 249's connection and cursor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, Self

from .. import _host
from .._host import Dialect, SqlRows
from .._values import text
from . import _statement, _transaction
from ._errors import Error, InterfaceError, ProgrammingError
from ._statement import Parameters
from ._transaction import Work
from ._values import READERS, Readers, read_row

Row = tuple[Any, ...]


class Column(NamedTuple):
    """`type_code` is the kind of the column's first value that is not NULL, such as `"integer"`."""

    name: str
    type_code: str
    display_size: None = None
    internal_size: None = None
    precision: None = None
    scale: None = None
    null_ok: None = None


def connect(database: str | None = None, *, autocommit: bool = False) -> Connection:
    """It opens nothing, so it may be called at a module's top level. The default is the manifest's only database."""
    return Connection(database, autocommit=autocommit)


def execute(statement: str, parameters: Parameters | None = None, *, database: str | None = None) -> Cursor:
    """Runs one statement in one round trip. It is kept if the attempt is done."""
    return Connection(database, autocommit=True).execute(statement, parameters)


class Connection:
    """A share of the attempt's transaction. What it has run is kept unless `rollback` or `close` undoes it."""

    _needs_commit = False
    _readers: Readers = READERS
    _work: Work | None = None

    def __init__(self, database: str | None = None, *, autocommit: bool = False) -> None:
        self._database = database
        self.autocommit = autocommit
        """Whether each statement counts as followed by `commit()`, which spares the savepoint."""
        self.closed = False

    @property
    def dialect(self) -> Dialect:
        return _transaction.current(self._database).dialect

    def cursor(self) -> Cursor:
        self._check_open()
        return Cursor(self)

    def execute(self, statement: str, parameters: Parameters | None = None) -> Cursor:
        return self.cursor().execute(statement, parameters)

    def commit(self) -> None:
        """Puts what has run beyond the reach of `rollback`. Others see it only once the attempt is done."""
        self._check_open()
        if work := self._open_work():
            work.transaction.commit(work)

    def rollback(self) -> None:
        """Undoes what this connection has run since its last `commit`."""
        self._check_open()
        if work := self._open_work():
            work.transaction.rollback(work)

    def close(self) -> None:
        """Rolls back first, as PEP 249 demands."""
        if not self.closed:
            try:
                self.rollback()
            finally:
                self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Commits, or after an exception rolls back, and closes."""
        try:
            if kind is None and not self.closed:
                self.commit()
        finally:
            # The first exception says more, and a failed rollback is raised again if the handler returns.
            with suppress(Error):
                self.close()

    def __del__(self) -> None:
        if self._work is not None and not self._needs_commit:
            self._work.is_open = False

    def _check_open(self) -> None:
        if self.closed:
            raise InterfaceError("the connection is closed")

    def _open_work(self) -> Work | None:
        """With `reuse`, a connection can outlast the attempt that its work belonged to."""
        work = self._work
        return work if work and work.is_open and work.transaction in _host.transactions.values() else None

    def _run(self, statement: str, parameters: Parameters | None) -> SqlRows:
        transaction = _transaction.current(self._database)
        statement, values = _statement.bind(text(statement, "a statement"), parameters, transaction.dialect)
        if self.autocommit:
            self.commit()
            return transaction.execute(statement, values, None)
        self._work = self._open_work() or Work(transaction, self._needs_commit)
        return transaction.execute(statement, values, self._work)


class Cursor:
    """Holds all the rows of its last statement, as tuples."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.arraysize = 1
        self.closed = False
        self._reset()

    def _reset(self) -> None:
        self.description: list[Column] | None = None
        self.rowcount = -1
        self.lastrowid: int | None = None
        self._rows: Iterator[Row] = iter(())

    def execute(self, statement: str, parameters: Parameters | None = None) -> Self:
        self._check_open()
        self._reset()
        columns, rows, self.rowcount, self.lastrowid = self.connection._run(statement, parameters)
        if columns:
            self.description = [
                Column(name, next((row[at][0] for row in rows if row[at][0] != "null"), "null"))
                for at, name in enumerate(columns)
            ]
            self._rows = iter([read_row(row, self.connection._readers) for row in rows])
        return self

    def executemany(self, statement: str, all_parameters: Iterable[Parameters]) -> Self:
        """One round trip for each. `rowcount` is their sum, and no rows are kept."""
        self._check_open()
        count = sum(self.execute(statement, parameters).rowcount for parameters in all_parameters)
        self.description, self.rowcount = None, count
        return self

    def fetchone(self) -> Row | None:
        return next(self._result(), None)

    def fetchmany(self, size: int | None = None) -> list[Row]:
        return list(islice(self._result(), self.arraysize if size is None else size))

    def fetchall(self) -> list[Row]:
        return list(self._result())

    def setinputsizes(self, sizes: object) -> None:
        """Does nothing, as PEP 249 allows."""

    def setoutputsize(self, size: int, column: int | None = None) -> None:
        """Does nothing, as PEP 249 allows."""

    def close(self) -> None:
        self.closed = True
        self._rows = iter(())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Row:
        return next(self._result())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self.closed:
            raise InterfaceError("the cursor is closed")
        self.connection._check_open()

    def _result(self) -> Iterator[Row]:
        if self.closed:
            raise InterfaceError("the cursor is closed")
        if self.description is None:
            raise ProgrammingError("there is nothing to fetch: the cursor has run no statement that returns rows")
        return self._rows
