"""PEP 249's type objects and constructors."""

from datetime import UTC, date, datetime, time


class TypeObject:
    """Equal to each `type_code` of its kind in a cursor's `description`."""

    def __init__(self, *type_codes: str) -> None:
        self._type_codes = type_codes

    def __eq__(self, other: object) -> bool:
        return other is self or other in self._type_codes

    def __hash__(self) -> int:
        return hash(self._type_codes)


STRING = TypeObject("text")
BINARY = TypeObject("bytes")
NUMBER = TypeObject("integer", "float", "decimal")
DATETIME = TypeObject("date", "time", "datetime", "instant")
ROWID = TypeObject()

Binary = bytes
Date = date
Time = time
Timestamp = datetime


def TimestampFromTicks(ticks: float) -> datetime:
    return datetime.fromtimestamp(ticks, UTC)


def DateFromTicks(ticks: float) -> date:
    return TimestampFromTicks(ticks).date()


def TimeFromTicks(ticks: float) -> time:
    return TimestampFromTicks(ticks).time()
