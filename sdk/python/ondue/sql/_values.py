"""Python's values as the WIT's SQL values, and back."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from .._host import Dialect, SqlValue
from .._values import to_json
from ._errors import DataError, NotSupportedError, ProgrammingError


@dataclass(frozen=True)
class Json:
    """A parameter to send as JSON, even if it is a string, a number or `None`."""

    value: object


@dataclass(frozen=True)
class Array:
    """A parameter to send as a PostgreSQL array. Lists inside it are further dimensions."""

    items: Iterable[object]


_JSON = json.JSONDecoder(parse_float=Decimal)


def read_json(source: str) -> Any:
    """As `json.loads`, but a number with a fraction or an exponent is a `Decimal`, so that no digit is lost."""
    return _JSON.decode(source)


Readers = Mapping[str, Callable[[str], object]]

READERS: Readers = {
    "decimal": Decimal,
    "json": read_json,
    "uuid": UUID,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "datetime": datetime.fromisoformat,
    "instant": datetime.fromisoformat,
}
"""For the cases that are not already what Python wants."""


def read_row(row: list[SqlValue], readers: Readers = READERS) -> tuple[Any, ...]:
    return tuple([readers[case](value) if case in readers else value for case, value in row])


def write(value: object, dialect: Dialect) -> SqlValue:
    try:
        return _write(value, dialect)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"a parameter of type {type(value).__name__} cannot be sent: {error}") from error


def _write(value: object, dialect: Dialect) -> SqlValue:
    """The bindings trap on a subclass, such as an enum's member, so each value is made anew as its base type."""
    match value:
        case None:
            return "null", None
        case bool():
            return "boolean", value
        case int():
            return ("integer", int(value)) if -(2**63) <= value < 2**63 else ("decimal", str(int(value)))
        case str():
            return "text", value.encode().decode()
        case float():
            return "float", float(value)
        case Decimal():
            return "decimal", format(value, "f")
        case bytes() | bytearray() | memoryview():
            return "bytes", bytes(value)
        case datetime() if value.utcoffset() is None:
            return "datetime", value.isoformat()
        case datetime():
            # RFC 3339 cannot write an offset that has seconds, as those of old dates do.
            return "instant", value.astimezone(UTC).isoformat()
        case date():
            return "date", value.isoformat()
        case time() if value.tzinfo is None:
            return "time", value.isoformat()
        case time() if dialect == "postgres" and value.utcoffset() is not None:
            return "text", value.isoformat()
        case time():
            raise NotSupportedError("a time with a zone needs PostgreSQL, and a fixed offset")
        case timedelta():
            return "text", _duration(value, dialect)
        case UUID():
            return "uuid", str(value)
        case dict() | list():
            return "json", to_json(value)
        case Json():
            return "json", to_json(value.value)
        case Array() if dialect == "postgres":
            return "text", _array(value.items)
        case Array():
            raise NotSupportedError("MySQL has no arrays. To match any item of a list, write `IN %s`")
    raise ProgrammingError(f"a parameter cannot be of type {type(value).__name__}")


def _duration(value: timedelta, dialect: Dialect) -> str:
    sign, size = "-" if value < timedelta() else "+", abs(value)
    hours, rest = size.seconds // 3600, f"{size.seconds // 60 % 60:02}:{size.seconds % 60:02}.{size.microseconds:06}"
    if dialect == "postgres":
        return f"{sign}{size.days} days {sign}{hours}:{rest}"
    return f"{sign.strip('+')}{size.days * 24 + hours}:{rest}"


def _array(items: Iterable[object]) -> str:
    if isinstance(items, str | bytes | Mapping):
        raise TypeError(f"an array is made from a list, not from a {type(items).__name__}")
    return "{" + ",".join(map(_array_item, items)) + "}"


def _array_item(item: object) -> str:
    if isinstance(item, list | tuple):
        return _array(item)
    case, value = _write(item, "postgres")
    if case == "null":
        return "NULL"
    text = f"\\x{value.hex()}" if case == "bytes" else str(value)
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
