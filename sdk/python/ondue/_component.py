"""The component's export. This module is imported at build time, and each instance starts from a snapshot of that."""

import gc
import importlib
import io
import logging
import sys
from typing import Any

from ondue_wit.exports import handler as wit

from . import _param, _run
from ._errors import Fail, Retry, Snooze
from ._values import escape_surrogates, millis
from ._wasm import WasmHost

# The standard library imports these on first use, and by then there are no files to import from.
_LATE_IMPORTS = """
    _strptime ast difflib tokenize unicodedata warnings encodings.ascii encodings.idna encodings.latin_1
    encodings.unicode_escape encodings.utf_8_sig encodings.utf_16 encodings.utf_16_be encodings.utf_16_le
"""
_WARM_UP_PARAM = '{"id":1000000000000000001,"text":"a","number":1.5,"list":[1,null]}'
_WARM_UP_ROUNDS = 100


def export(module: str) -> type:
    """The class that componentize-py expects, serving the `handle` of this module."""
    logging.basicConfig(level=logging.DEBUG, format="%(message)s", handlers=[_run.LogHandler()])
    for name in _LATE_IMPORTS.split():
        importlib.import_module(name)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    handle: Any = getattr(importlib.import_module(module), "handle", None)
    if not callable(handle):
        raise TypeError(f"the module {module} must define a function `handle(task)`")
    kind = _param.kind_of(handle)
    if "sqlalchemy.orm" in sys.modules:
        # Left to the first query, this would be done again in each instance, and a faulty model would pass the build.
        sys.modules["sqlalchemy.orm"].configure_mappers()
    _warm_up()
    # A collection would write to every object of the snapshot, and so copy its pages for each task.
    gc.collect()
    gc.freeze()
    return _serve(handle, kind)


def _warm_up() -> None:
    """Python specialises code and fills caches on the first calls. Done before the snapshot, no task repeats that."""
    for handle in (lambda task: None, lambda task: task.param):
        handler = _serve(handle, Any)()
        for _ in range(_WARM_UP_ROUNDS):
            handler.run(_WARM_UP_PARAM)


def _serve(handle: _run.Handler, kind: Any) -> type:
    host = WasmHost()

    class Handler:
        def run(self, param: str) -> wit.Outcome:
            try:
                return wit.Outcome_Done(_run.attempt(host, handle, kind, param))
            except Retry as retry:
                after = None if retry.after is None else millis(retry.after)
                return wit.Outcome_Retry(wit.Retry(escape_surrogates(retry.reason), after))
            except Snooze as snooze:
                return wit.Outcome_Snooze(millis(snooze.wait))
            except Fail as fail:
                return wit.Outcome_Fail(escape_surrogates(fail.reason))
            finally:
                sys.stdout.flush()
                sys.stderr.flush()

    return Handler
