"""The executor's own key-value store. An attempt sees its own writes; others see them once it is done."""

import operator

from ._host import current
from ._values import Duration, millis, text


def get(key: str) -> str | None:
    """If the value has changed by the time that the attempt is done, the task runs again."""
    return current().get(text(key, "a key"))


def set(key: str, value: str, *, ttl: Duration | None = None) -> None:
    current().set(text(key, "a key"), text(value, "a value"), None if ttl is None else millis(ttl))


def delete(key: str) -> None:
    current().delete(text(key, "a key"))


def increment(key: str, by: int = 1) -> None:
    """Adds to a decimal integer, or to zero. It reads nothing, so it never conflicts."""
    by = operator.index(by)
    if not -(2**63) <= by < 2**63:
        raise OverflowError(f"{by} does not fit in 64 bits")
    current().increment(text(key, "a key"), by)
