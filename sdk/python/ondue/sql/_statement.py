"""Turns `%s` and `%(name)s` into the server's placeholders. No value is ever written into the text."""

import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

from .._host import Dialect, SqlValue
from ._errors import ProgrammingError
from ._values import Array, write

Parameters = Sequence[Any] | Mapping[str, Any]

_PERCENT = r"%%|%(?:\((?P<name>[^)]+)\))?s"
_QUOTED = {
    "postgres": r"""\b[Ee]'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*"|(?<![\w$])\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$""",
    "mysql": r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`""",
}
_COMMENT = {"postgres": r"--[^\n]*|/\*.*?\*/", "mysql": r"(?:--(?=\s)|#)[^\n]*|/\*.*?\*/"}
_TOKENS = {
    dialect: re.compile(rf"(?P<quoted>{quoted})|(?P<comment>{_COMMENT[dialect]})|{_PERCENT}|%(?=[\w(])", re.DOTALL)
    for dialect, quoted in _QUOTED.items()
}
_PERCENTS = re.compile(_PERCENT)

_AFTER_IN = re.compile(r"\bIN\s*(\(\s*)?\Z", re.IGNORECASE)
_AFTER_ANY = re.compile(r"\b(?:ANY|ALL|SOME)\s*\(\s*\Z", re.IGNORECASE)
_ARRAY_CAST = re.compile(r"""\s*(?:::|AS\s)\s*[\w."]+(?: precision| varying)?(?:\([\d, ]+\))?\[\]""", re.IGNORECASE)


class _Placeholder(NamedTuple):
    name: str | None
    before: str
    """The text since the previous placeholder."""
    after: str
    """The text up to the next."""


def bind(statement: str, parameters: Parameters | None, dialect: Dialect) -> tuple[str, list[SqlValue]]:
    """As in psycopg and PyMySQL, `%` means nothing in a statement that is given no parameters."""
    if parameters is None:
        return statement, []
    if isinstance(parameters, str | bytes | bytearray) or not isinstance(parameters, Sequence | Mapping):
        raise ProgrammingError(f"the parameters must be a tuple, a list or a dict, not {type(parameters).__name__}")
    start, placeholders = _split(statement, dialect)
    if not placeholders and not isinstance(parameters, Mapping):
        # Any parameters belong to the server's own placeholders, which the daemon counts.
        return start, [write(value, dialect) for value in parameters]

    values: list[SqlValue] = []

    def mark(value: object) -> str:
        if isinstance(value, tuple):
            return f"({marks(value)})"
        values.append(write(value, dialect))
        if dialect == "mysql":
            return "?"
        # It goes as text, which in `now() - $1` would be read as a timestamp.
        return f"${len(values)}::interval" if isinstance(value, timedelta) else f"${len(values)}"

    def marks(items: Any) -> str:
        if not items:
            raise ProgrammingError("SQL has no empty list, so check for one before running the statement")
        return ", ".join(map(mark, items))

    def fill(place: _Placeholder, value: object) -> str:
        if isinstance(value, list | tuple | set | frozenset):
            if after_in := _AFTER_IN.search(place.before):
                alone_in_brackets = after_in[1] and place.after.lstrip().startswith(")")
                return marks(value) if alone_in_brackets else mark(tuple(value))
            if _AFTER_ANY.search(place.before) or _ARRAY_CAST.match(place.after):
                return mark(Array(value))
        return mark(value)

    pieces = [start]
    # PostgreSQL takes an expression in GROUP BY for the one in SELECT only if their parameters are the same.
    shared: dict[str, str] = {}
    for place, value in zip(placeholders, _values_for(placeholders, parameters), strict=True):
        if dialect == "postgres" and place.name and value is not None and not isinstance(value, list | tuple | set):
            if place.name not in shared:
                shared[place.name] = fill(place, value)
            pieces += shared[place.name], place.after
        else:
            pieces += fill(place, value), place.after
    return "".join(pieces), values


def _values_for(placeholders: list[_Placeholder], parameters: Parameters) -> Sequence[object]:
    names = [place.name for place in placeholders if place.name is not None]
    if isinstance(parameters, Mapping):
        if len(names) < len(placeholders):
            raise ProgrammingError("%s takes its value from a tuple or a list. With a dict, write %(name)s")
        try:
            return [parameters[name] for name in names]
        except KeyError as missing:
            raise ProgrammingError(f"no parameter is named {missing}") from None
    if names:
        raise ProgrammingError(f"%({names[0]})s takes its value from a dict. With a tuple or a list, write %s")
    if len(parameters) != len(placeholders):
        raise ProgrammingError(f"the statement has {len(placeholders)} of %s, but was given {len(parameters)} values")
    return parameters


@lru_cache(maxsize=64)
def _split(statement: str, dialect: Dialect) -> tuple[str, list[_Placeholder]]:
    """The text before the first placeholder, and the placeholders."""
    texts, names, end = [""], [], 0
    for token in _TOKENS[dialect].finditer(statement):
        texts[-1] += statement[end : token.start()]
        end = token.end()
        if token["quoted"]:
            texts[-1] += _PERCENTS.sub(_percent_in_quotes, token[0])
        elif token["comment"] or token[0] == "%%":
            texts[-1] += token[0].replace("%%", "%")
        elif token[0] == "%":
            found = statement[token.start() :].split()[0]
            raise ProgrammingError(f"{found} is not a placeholder. Write %s or %(name)s, or %% for a percent sign")
        else:
            names.append(token["name"])
            texts.append("")
    texts[-1] += statement[end:]
    return texts[0], [_Placeholder(name, texts[at], texts[at + 1]) for at, name in enumerate(names)]


def _percent_in_quotes(found: re.Match[str]) -> str:
    if found[0] != "%%":
        raise ProgrammingError(f"{found[0]} cannot be bound inside quotes. Move it out, or write %% for a percent sign")
    return "%"
