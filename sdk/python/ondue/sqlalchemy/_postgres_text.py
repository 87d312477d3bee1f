"""Reads the arrays and intervals that PostgreSQL prints."""

import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ..sql import DataError

_ARRAY_TOKEN = re.compile(r'[{}]|"((?:[^"\\]|\\.)*)"|[^{},"]+', re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_INTERVAL = re.compile(
    r"(?:([+-]?\d+) years? ?)?(?:([+-]?\d+) mons? ?)?(?:([+-]?\d+) days? ?)?(?:([+-]?)(\d+):(\d+):(\d+)(?:\.(\d+))?)?"
)


def read_array(source: str, read_item: Callable[[str], object]) -> list[Any]:
    # An array that does not start at index 1 has its bounds in front, as in `[0:1]={5,6}`.
    start = source.find("{")
    if start < 0:
        raise DataError(f"{source!r} is not an array")
    levels: list[list[Any]] = [[]]
    for token in _ARRAY_TOKEN.finditer(source, start):
        if token[0] == "{":
            levels.append([])
        elif token[0] == "}":
            levels[-2].append(levels[-1])
            levels.pop()
        elif token[1] is not None:
            levels[-1].append(read_item(_ESCAPE.sub(r"\1", token[1])))
        else:
            levels[-1].append(None if token[0] == "NULL" else read_item(token[0]))
    return list(levels[0][0])


def read_interval(source: str) -> timedelta:
    """As in psycopg, a month counts as 30 days and a year as 365."""
    found = _INTERVAL.fullmatch(source)
    if found is None:
        raise DataError(f"the interval {source!r} is not finite, or the server's IntervalStyle is not `postgres`")
    years, months, days, sign, hours, minutes, seconds, fraction = found.groups("0")
    clock = timedelta(
        hours=int(hours), minutes=int(minutes), seconds=int(seconds), microseconds=int(fraction.ljust(6, "0"))
    )
    return timedelta(days=int(years) * 365 + int(months) * 30 + int(days)) + (-clock if sign == "-" else clock)
