"""Write an ondue executor as one function, `handle(task)`.

Returning is done, and the value is the task's result. Raising `Retry`, `Snooze` or `Fail` makes the other outcomes, and
any other exception is a retry. `state`, `follow_ups` and `streams` take effect together when the attempt is done.
"""

from . import config, follow_ups, http, state, streams
from ._errors import Fail, Refused, Retry, Snooze
from ._task import Task

__all__ = ["Fail", "Refused", "Retry", "Snooze", "Task", "config", "follow_ups", "http", "state", "streams"]
