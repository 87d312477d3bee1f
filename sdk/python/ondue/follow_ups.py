"""Tasks of the executors in the manifest's `allow_schedule`, added or cancelled when the attempt is done."""

import json
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from ._host import current
from ._values import Duration, span, text, to_json


@dataclass(frozen=True)
class FollowUp:
    """What `schedule` asked for."""

    executor: str
    raw_param: str
    due: timedelta | datetime
    id: str | None
    group: str | None
    expires: timedelta | None

    @property
    def param(self) -> Any:
        return json.loads(self.raw_param)


def schedule(
    executor: str,
    param: object = None,
    *,
    after: Duration | None = None,
    at: datetime | None = None,
    id: str | None = None,
    group: str | None = None,
    expires: Duration | None = None,
) -> None:
    """Adds a task, due at once unless `after` or `at` says otherwise.

    It replaces any task that has this `id`, and is dead if it has not started `expires` after its due time.
    """
    if at is not None and after is not None:
        raise ValueError("give `after` or `at`, not both")
    if at is not None and at.utcoffset() is None:
        raise ValueError(f"`at` needs a time zone, and {at} has none")
    current().schedule(
        FollowUp(
            executor=text(executor, "an executor"),
            raw_param=to_json(param),
            due=at or span(after or 0),
            id=None if id is None else text(id, "an id"),
            group=None if group is None else text(group, "a group"),
            expires=None if expires is None else span(expires),
        )
    )


def cancel(id: str) -> None:
    """Does nothing if no such task is pending."""
    current().cancel(text(id, "an id"))
