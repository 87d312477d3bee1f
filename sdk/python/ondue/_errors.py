"""The outcomes other than done, and the daemon's refusals."""

from ._values import Duration, span


class Retry(Exception):
    """Run again if attempts are left, after this wait or else the manifest's backoff."""

    def __init__(self, reason: object, *, after: Duration | None = None) -> None:
        super().__init__(reason)
        self.reason = str(reason)
        self.after = None if after is None else span(after)


class Snooze(Exception):
    """Run again after this wait, at no cost in attempts."""

    def __init__(self, wait: Duration) -> None:
        super().__init__(wait)
        self.wait = span(wait)


class Fail(Exception):
    """The task is dead."""

    def __init__(self, reason: object) -> None:
        super().__init__(reason)
        self.reason = str(reason)


class Refused(Exception):
    """The daemon refused a call. The text names the limit, or the manifest line that would allow it."""
