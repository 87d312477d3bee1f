"""The task that a handler is given."""

from datetime import datetime, timedelta
from typing import Generic, TypeVar, cast

from ._host import current
from ._values import EPOCH

P = TypeVar("P")


class Task(Generic[P]):
    """A task, with its `param` read as `P`. `raw_param` is the JSON as the producer wrote it."""

    __slots__ = ("param", "raw_param")

    def __init__(self, param: P, raw_param: str) -> None:
        self.param = param
        self.raw_param = raw_param

    @property
    def id(self) -> str:
        return cast(str, current().fact("id"))

    @property
    def queue(self) -> str:
        return cast(str, current().fact("queue"))

    @property
    def executor(self) -> str:
        return cast(str, current().fact("executor"))

    @property
    def group(self) -> str | None:
        return cast("str | None", current().fact("group"))

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return cast(int, current().fact("attempt"))

    @property
    def max_attempts(self) -> int:
        return cast(int, current().fact("max_attempts"))

    @property
    def first_due(self) -> datetime:
        """When the first attempt was due."""
        return EPOCH + timedelta(milliseconds=current().fact("first_due_ms"))

    @property
    def deadline(self) -> datetime:
        """When this attempt will be stopped."""
        return EPOCH + timedelta(milliseconds=current().fact("deadline_ms"))

    @property
    def idempotency_key(self) -> str:
        """New for each task and each replacement, and the same on every attempt. Send it with what cannot be undone."""
        return cast(str, current().fact("idempotency_key"))

    @property
    def message(self) -> str | None:
        """For a task that came through the sorted set, the producer's whole JSON message."""
        return cast("str | None", current().fact("message"))
