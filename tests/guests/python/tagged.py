"""The probe's tagged JSON as Python's own SQL values, and back."""

from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from ondue import sql
from ondue._values import to_json

NATIVE: dict[str, Callable[[Any], object]] = {
    "boolean": bool,
    "integer": int,
    "float": float,
    "decimal": Decimal,
    "bytes": bytes.fromhex,
    "json": lambda text: sql.Json(sql.read_json(text)),
    "uuid": UUID,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "datetime": datetime.fromisoformat,
    "instant": datetime.fromisoformat,
}


def untag(tagged: dict[str, Any] | None, task_id: str) -> object:
    if tagged is None:
        return None
    [(case, value)] = tagged.items()
    return value.replace("$id", task_id) if case == "text" else NATIVE[case](value)


def clock(value: datetime | time) -> str:
    text = value.replace(tzinfo=None).isoformat()
    return text.rstrip("0") if value.microsecond else text


def tag(value: object, type_code: str) -> dict[str, object] | None:
    match value:
        case None:
            return None
        case _ if type_code == "json":
            return {"json": to_json(value)}
        case bool():
            return {"boolean": value}
        case int():
            return {"integer": str(value)}
        case float():
            return {"float": value}
        case Decimal():
            return {"decimal": format(value, "f")}
        case str():
            return {"text": value}
        case bytes():
            return {"bytes": value.hex()}
        case UUID():
            return {"uuid": str(value)}
        case datetime():
            return {"instant": clock(value) + "Z"} if value.tzinfo else {"datetime": clock(value)}
        case date():
            return {"date": value.isoformat()}
        case time():
            return {"time": clock(value)}
    raise TypeError(f"{value!r} has no tag")


def describe(cursor: sql.Cursor) -> dict[str, object]:
    columns = cursor.description or []
    rows = cursor.fetchall() if columns else []
    return {
        "columns": [column.name for column in columns],
        "rows": [[tag(value, column.type_code) for value, column in zip(row, columns, strict=True)] for row in rows],
        "count": cursor.rowcount,
        "last_insert_id": cursor.lastrowid,
    }
