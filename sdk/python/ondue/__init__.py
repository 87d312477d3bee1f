"""Write an ondue executor as one function, `handle(task)`.

Returning is done, and the value is the task's result. Raising `Retry`, `Snooze` or `Fail` makes the other outcomes, and
any other exception is a retry. `state`, `follow_ups`, `streams` and `sql` take effect together when the attempt is
done. `sql` is loaded only by `from ondue import sql`, so that other plugins do not carry it.
"""

from . import config, follow_ups, http, state, streams
from ._errors import Fail, Refused, Retry, Snooze
from ._task import Task

__all__ = ["Fail", "Refused", "Retry", "Snooze", "Task", "config", "follow_ups", "http", "state", "streams"]
