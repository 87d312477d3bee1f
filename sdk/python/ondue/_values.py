"""Python's values in the forms that the WIT takes. The bindings trap on a wrong type, so these raise first."""

import dataclasses
import json
import sys
from datetime import UTC, datetime, timedelta
from typing import Any

Duration = timedelta | float
"""A plain number is seconds."""

EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)


def span(duration: Duration) -> timedelta:
    """A wait that is already over counts as none."""
    return max(duration if isinstance(duration, timedelta) else timedelta(seconds=duration), timedelta())


def millis(duration: Duration) -> int:
    """Rounds up, so that nothing is early."""
    return -(-span(duration) // _MILLISECOND)


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    return value.encode().decode()


def escape_surrogates(value: str) -> str:
    """UTF-8 cannot carry a lone surrogate. Python's escape for one is also JSON's."""
    return value if value.isascii() else value.encode(errors="backslashreplace").decode()


class _HasDecimal(Exception):
    """Python's encoder has no way to write a number digit for digit."""


def _is_decimal(value: object) -> bool:
    """A plugin that has no use for the module does not carry it."""
    return "decimal" in sys.modules and isinstance(value, sys.modules["decimal"].Decimal)


def _fields(value: object) -> dict[str, object]:
    if _is_decimal(value):
        raise _HasDecimal
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"{type(value).__name__} has no JSON form")


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_fields)
_DECODER = json.JSONDecoder()


def from_json(source: str) -> object:
    """As `json.loads`, which is left the rare cases because it runs two regular expressions to skip white space."""
    try:
        value, end = _DECODER.raw_decode(source)
        if end == len(source):
            return value
    except ValueError:
        pass
    return json.loads(source)


def to_json(value: object) -> str:
    return escape_surrogates(_encode(value))


def _encode(value: Any) -> str:
    if _is_decimal(value):
        if not value.is_finite():
            raise ValueError(f"{value} has no JSON form")
        return str(value)
    try:
        return _ENCODER.encode(value)
    except _HasDecimal:
        pass
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_encode, value))}]"
    members = value if isinstance(value, dict) else _fields(value)
    # The encoder writes each key and its colon, so that keys follow its rules.
    return "{" + ",".join(_ENCODER.encode({key: 0})[1:-2] + _encode(item) for key, item in members.items()) + "}"
