"""Reading a `param` as the type that the handler's annotation names."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from ._errors import Fail

_JSON_NAMES: dict[Any, str] = {
    NoneType: "null",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}


def kind_of(handler: Callable[..., object]) -> Any:
    """The `P` of the handler's `Task[P]`. One that JSON cannot fill is an error now, not a failure in each task."""
    names = list(inspect.signature(handler).parameters)
    if not names or inspect.iscoroutinefunction(handler):
        raise TypeError("a handler is a plain function, not async, that takes the task")
    kind = next(iter(get_args(get_type_hints(handler).get(names[0]))), Any)
    _check(kind, set())
    return kind


def _check(kind: Any, seen: set[Any]) -> None:
    origin = get_origin(kind)
    if kind in seen or kind in (Any, object) or kind in _JSON_NAMES or origin is Literal:
        return
    seen.add(kind)
    if _is_record(kind):
        parts = [field for field, _ in _fields(kind).values()]
    elif origin in (list, Union, UnionType) or (origin is dict and get_args(kind)[:1] == (str,)):
        parts = list(get_args(kind))
    else:
        raise TypeError(f"a param cannot be read as {kind}: use JSON's types, dataclasses and TypedDicts, or Any")
    for part in parts:
        _check(part, seen)


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or is_typeddict(kind)


@cache
def _fields(record: Any) -> dict[str, tuple[Any, bool]]:
    """Each field's type, and whether it is required."""
    hints = get_type_hints(record)
    if is_typeddict(record):
        return {name: (hint, name in record.__required_keys__) for name, hint in hints.items()}
    return {
        field.name: (hints[field.name], field.default is field.default_factory is dataclasses.MISSING)
        for field in dataclasses.fields(record)
        if field.init
    }


def read(kind: Any, value: Any, path: str = "") -> Any:
    """Raises `Fail`, because no retry would change the `param`."""
    if kind is Any or kind is object or kind is type(value):
        return value
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        if any(type(choice) is type(value) and choice == value for choice in arguments):
            return value
        raise _misfit(path, f"expected one of {list(arguments)}")
    if origin in (Union, UnionType):
        return _read_union(arguments, value, path)
    if kind is float and type(value) is int:
        # Left as an int, which a float could round.
        return value
    if origin is list and isinstance(value, list):
        return [read(arguments[0], item, f"{path}[{at}]") for at, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: read(arguments[1], item, f"{path}.{key}") for key, item in value.items()}
    if _is_record(kind) and isinstance(value, dict):
        return _read_record(kind, value, path)
    raise _misfit(path, f"expected {_JSON_NAMES.get(origin or kind, 'an object')}, not {_JSON_NAMES[type(value)]}")


def _read_union(choices: tuple[Any, ...], value: Any, path: str) -> Any:
    misfits = []
    for choice in choices:
        try:
            return read(choice, value, path)
        except Fail as misfit:
            misfits.append(misfit)
    raise misfits[0]


def _read_record(record: Any, value: dict[str, Any], path: str) -> Any:
    found = {}
    for name, (kind, required) in _fields(record).items():
        if name in value:
            found[name] = read(kind, value[name], f"{path}.{name}")
        elif required:
            raise _misfit(path, f"missing field `{name}`")
    return record(**found)


def _misfit(path: str, why: str) -> Fail:
    return Fail(f"bad param at {path.removeprefix('.')}: {why}" if path else f"bad param: {why}")
