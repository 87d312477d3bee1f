"""What the two dialects share: how SQLAlchemy reaches `ondue.sql`."""

from collections.abc import Callable
from typing import Any, ClassVar

from sqlalchemy import URL, NullPool, Pool
from sqlalchemy.engine.default import DefaultDialect

from .. import sql
from .._host import Dialect
from .._values import to_json
from ..sql._values import Readers


class _Connection(sql.Connection):
    # SQLAlchemy undoes the work of an abandoned session whenever the garbage collector finds it. Were that work kept
    # otherwise, the outcome would be a matter of chance.
    _needs_commit = True


class Driver(DefaultDialect):
    driver = "ondue"
    default_paramstyle = "pyformat"
    supports_native_decimal = True
    supports_sane_multi_rowcount = True
    returns_native_bytes = True

    speaks: ClassVar[Dialect]
    readers: Readers
    database: str | None = None

    def __init__(
        self,
        json_serializer: Callable[[Any], str] | None = None,
        json_deserializer: Callable[[str], Any] | None = None,
        **options: Any,
    ) -> None:
        options.update(json_serializer=json_serializer or to_json, json_deserializer=json_deserializer or sql.read_json)
        super().__init__(**options)

    @classmethod
    def import_dbapi(cls) -> Any:
        return sql

    @classmethod
    def get_pool_class(cls, url: URL) -> type[Pool]:
        """The daemon has the pool."""
        return NullPool

    def create_connect_args(self, url: URL) -> Any:
        self.database = url.database
        return [], {}

    def connect(self, *arguments: Any, **options: Any) -> Any:
        connection = _Connection(self.database)
        if connection.dialect != self.speaks:
            raise sql.ProgrammingError(f"the engine is for {self.name}, but the database is {connection.dialect}")
        connection._readers = self.readers
        return connection

    def ask(self, query: str) -> tuple[Any, ...]:
        """The one row of a query about the server, which needs no savepoint."""
        [row] = sql.execute(query, database=self.database)
        return row

    def is_disconnect(self, e: Exception, connection: Any, cursor: Any) -> bool:
        """The daemon deals with a lost connection itself."""
        return False

    def get_isolation_level_values(self, dbapi_conn: Any) -> Any:
        """The daemon has begun the transaction, so its level is settled."""
        return ["AUTOCOMMIT"]

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        dbapi_connection.autocommit = True

    def reset_isolation_level(self, dbapi_conn: Any) -> None:
        dbapi_conn.autocommit = self._on_connect_isolation_level == "AUTOCOMMIT"

    def get_default_isolation_level(self, dbapi_conn: Any) -> Any:
        return None

    def detect_autocommit_setting(self, dbapi_conn: Any) -> bool:
        return bool(dbapi_conn.autocommit)
