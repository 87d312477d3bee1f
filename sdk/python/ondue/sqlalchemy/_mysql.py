"""SQLAlchemy's dialect for MySQL and MariaDB."""

from typing import Any

from sqlalchemy import Connection, Time
from sqlalchemy.dialects.mysql import BIT, TIME
from sqlalchemy.dialects.mysql.base import MySQLDialect

from .. import sql
from ..sql._transaction import MYSQL_SETTINGS
from ..sql._values import READERS
from ._driver import Driver


class _Time(TIME):
    def result_processor(self, dialect: Any, coltype: object) -> Any:
        """SQLAlchemy's own expects the `timedelta` that other drivers give."""
        return None


class _Bit(BIT):
    def result_processor(self, dialect: Any, coltype: object) -> Any:
        """SQLAlchemy's own expects bytes, and the daemon gives the number."""
        return None


class Dialect(Driver, MySQLDialect):
    speaks = "mysql"
    supports_statement_cache = True
    colspecs = {**MySQLDialect.colspecs, Time: _Time, BIT: _Bit}  # noqa: RUF012
    # SQLAlchemy parses a JSON column itself, and on MariaDB it comes as text in any case.
    readers = {**READERS, "json": str}  # noqa: RUF012

    def initialize(self, connection: Connection) -> None:
        """Each fresh instance does this, so SQLAlchemy's five queries are answered from one."""
        self._version, self._schema, sql_mode, casing = self.ask(MYSQL_SETTINGS)
        self._settings = {"sql_mode": sql_mode, "lower_case_table_names": str(casing)}
        super().initialize(connection)

    def _get_server_version_info(self, connection: Connection) -> tuple[int, ...]:
        return self._parse_server_version(self._version)

    def _get_default_schema_name(self, connection: Connection) -> Any:
        return self._schema

    def _fetch_setting(self, connection: Connection, setting_name: str) -> str | None:
        if setting_name in self._settings:
            return str(self._settings[setting_name])
        return super()._fetch_setting(connection, setting_name)

    def _detect_charset(self, connection: Connection) -> str:
        return "utf8mb4"

    def _extract_error_code(self, exception: Any) -> int | None:
        return exception.number if isinstance(exception, sql.Error) else None
