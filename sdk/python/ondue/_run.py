"""One attempt: from the `param` to the handler, and from what it does to an outcome."""

import logging
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from . import _host, _param
from ._errors import Fail, Retry, Snooze
from ._task import Task
from ._values import escape_surrogates, from_json, to_json

Handler = Callable[[Task[Any]], object]


def attempt(host: _host.Host, handler: Handler, kind: Any, param: str) -> str | None:
    """Returns the result's JSON, or raises `Retry`, `Snooze` or `Fail` and nothing else."""
    try:
        value = from_json(param)
    except (ValueError, RecursionError) as error:
        raise Fail(f"bad param: {error}") from error
    _host.running = host
    try:
        result = handler(Task(_param.read(kind, value), param))
        for transaction in _host.transactions.values():
            transaction.finish()
    except (Retry, Snooze, Fail):
        raise
    except BaseException as error:
        raise Retry(describe(error)) from error
    finally:
        _host.running = None
        _host.transactions.clear()
    try:
        return None if result is None else to_json(result)
    except Exception as error:
        raise Fail(f"the result cannot be written as JSON: {error}") from error


def describe(error: BaseException) -> str:
    """The message comes first, because a list shows one line and the daemon clips a long reason."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    summary = traceback.TracebackException(type(error), error, frames)
    # componentize-py mounts each folder of sources as /0, /1 and so on.
    stack = re.sub(r'File "/\d+/', 'File "', "".join(summary.format()))
    return ("".join(summary.format_exception_only()) + stack).rstrip()


class LogHandler(logging.Handler):
    """Sends the `logging` module's records to the running attempt's log."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = escape_surrogates(self.format(record))
        except Exception:
            self.handleError(record)
            return
        if _host.running is None:
            print(message, file=sys.stderr)
        else:
            _host.running.log(record.levelno, message)
