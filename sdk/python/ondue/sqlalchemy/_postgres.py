"""SQLAlchemy's dialect for PostgreSQL."""

from collections.abc import Callable
from decimal import Decimal
from functools import cached_property
from typing import Any

from sqlalchemy import Connection, types
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql import pg_catalog
from sqlalchemy.dialects.postgresql.base import PGDialect

from .. import sql
from ..sql._values import READERS, Readers
from . import _postgres_text
from ._driver import Driver


class _String(types.String):
    # Text is sent with no type, and in a call such as `concat($1, $2)` the server could infer none.
    render_bind_cast = True


class _Number:
    asdecimal: bool

    def result_processor(self, dialect: Any, coltype: object) -> Any:
        """An expression that SQLAlchemy takes for a decimal may come as a float, and the other way round."""
        convert = Decimal if self.asdecimal else float
        return lambda value: None if value is None else convert(str(value))


class _Numeric(_Number, types.Numeric[Any]):
    pass


class _Float(_Number, types.Float[Any]):
    pass


class _Parsed(types.JSON):
    render_bind_cast = True

    def result_processor(self, dialect: Any, coltype: object) -> Any:
        """The connection has parsed it, as it does JSON of which SQLAlchemy knows nothing."""
        return None


class _Json(_Parsed, postgresql.JSON):
    pass


class _Jsonb(_Parsed, postgresql.JSONB):
    pass


class _Interval(postgresql.INTERVAL):
    @classmethod
    def adapt_emulated_to_native(cls, interval: Any, **kw: Any) -> Any:  # type: ignore[override]
        return cls(precision=interval.second_precision)

    def result_processor(self, dialect: Any, coltype: object) -> Any:
        return lambda value: None if value is None else _postgres_text.read_interval(value)


class _Array(postgresql.ARRAY[Any]):
    render_bind_cast = True

    def bind_processor(self, dialect: Any) -> Any:
        process: Any = super().bind_processor(dialect)
        return lambda value: None if value is None else sql.Array(process(value))

    def result_processor(self, dialect: Any, coltype: object) -> Any:
        process, read = super().result_processor(dialect, coltype), _item_reader(self.item_type, dialect.readers)
        return lambda value: None if value is None else process(_postgres_text.read_array(value, read))


class _Int2Vector(pg_catalog._SpaceVector, pg_catalog.INT2VECTOR):
    pass


class _OidVector(pg_catalog._SpaceVector, pg_catalog.OIDVECTOR):
    pass


def _item_reader(kind: Any, readers: Readers) -> Callable[[str], object]:
    """Gives an array's item as it would have come in a column of its own."""
    while isinstance(kind, types.TypeDecorator) and not isinstance(kind, types.Interval):
        kind = kind.impl_instance
    by_type: list[tuple[type, Callable[[str], object]]] = [
        (types.Boolean, lambda text: text == "t"),
        (types.Integer, int),
        (postgresql.OID, int),
        (types.Float, float),
        (types.Numeric, readers["decimal"]),
        (types.LargeBinary, lambda text: bytes.fromhex(text.removeprefix("\\x"))),
        (types.JSON, readers["json"]),
        (types.Uuid, readers["uuid"]),
        (types.Date, readers["date"]),
        (types.Time, readers["time"]),
        (types.DateTime, readers["datetime"]),
    ]
    return next((read for base, read in by_type if isinstance(kind, base)), str)


class Dialect(Driver, PGDialect):
    speaks = "postgres"
    supports_statement_cache = True
    colspecs = {  # noqa: RUF012
        **PGDialect.colspecs,
        types.String: _String,
        postgresql.CITEXT: postgresql.CITEXT,
        types.Numeric: _Numeric,
        types.Float: _Float,
        types.JSON: _Json,
        postgresql.JSONB: _Jsonb,
        types.Interval: _Interval,
        postgresql.INTERVAL: _Interval,
        types.ARRAY: _Array,
        pg_catalog.INT2VECTOR: _Int2Vector,
        pg_catalog.OIDVECTOR: _OidVector,
    }

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.readers = {**READERS, "json": self._json_deserializer or sql.read_json}

    def initialize(self, connection: Connection) -> None:
        """Each fresh instance would pay for SQLAlchemy's four queries, and few statements depend on their answers."""

    @cached_property
    def _settings(self) -> tuple[Any, ...]:
        return self.ask(
            "SELECT current_setting('server_version_num')::int, current_schema()::text, "
            "current_setting('standard_conforming_strings')"
        )

    @property
    def server_version_info(self) -> tuple[int, int]:  # type: ignore[override]
        return divmod(int(self._settings[0]), 10_000)

    @property
    def default_schema_name(self) -> Any:  # type: ignore[override]
        return self._settings[1]

    @property
    def _backslash_escapes(self) -> bool:  # type: ignore[override]
        return bool(self._settings[2] == "off")

    @property
    def _supports_jsonb_subscripting(self) -> bool:  # type: ignore[override]
        return self.server_version_info >= (14,)

    @property
    def supports_virtual_generated_columns(self) -> bool:  # type: ignore[override]
        return self.server_version_info >= (18,)
