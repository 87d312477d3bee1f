"""The conformance executor, which takes the same steps as tests/guests/probe."""

import logging
import random
import secrets
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import humanize
from tagged import describe, untag

from ondue import Fail, Retry, Snooze, Task, config, follow_ups, http, sql, state, streams

runs = 0


def handle(task: Task[list[list[Any]]]) -> list[object]:
    global runs
    runs += 1
    return [result for step in task.param for result in take(task, step)]


def take(task: Task[Any], step: list[Any]) -> Iterator[object]:
    def value(at: int) -> Any:
        return step[at] if at < len(step) else None

    def optional(at: int) -> str | None:
        return value(at).replace("$id", task.id) if isinstance(value(at), str) else None

    def text(at: int) -> str:
        return optional(at) or ""

    def number(at: int, default: int = 0) -> int:
        return value(at) if isinstance(value(at), int) else default

    def ms(at: int) -> timedelta | None:
        return timedelta(milliseconds=value(at)) if isinstance(value(at), int) else None

    match step[0]:
        case "now_us":
            yield time.time_ns() // 1000
        case "info":
            yield {
                "id": task.id,
                "queue": task.queue,
                "executor": task.executor,
                "group": task.group,
                "attempt": task.attempt,
                "max_attempts": task.max_attempts,
                "key": task.idempotency_key,
                "first_due_ms": round(task.first_due.timestamp() * 1000),
                "deadline_ms": round(task.deadline.timestamp() * 1000),
                "message": task.message,
            }
        case "value":
            yield step[1]
        case "runs":
            yield runs
        case "random":
            yield str(random.getrandbits(64))
        case "randoms":
            yield [str(random.random()), str(uuid.uuid4()), secrets.token_hex()]
        case "dependency":
            yield humanize.intcomma(1234567) == "1,234,567"
        case "config":
            yield config.get(text(1))
        case "has_secret":
            yield config.has_secret(text(1))
        case "secret_length":
            secret = config.secret(text(1))
            yield None if secret is None else len(secret.encode())
        case "get":
            yield state.get(text(1))
        case "http":
            response = http.request(text(1), text(2), body=text(3))
            yield [response.status, response.body[:200].decode(errors="replace")]
        case "before_attempt":
            if task.attempt < number(1):
                yield from take(task, step[2:])
        case "before_ms":
            if time.time() * 1000 < number(1):
                yield from take(task, step[2:])
        case "retry":
            raise Retry(text(1), after=ms(2))
        case "snooze":
            raise Snooze(ms(1) or 0)
        case "fail":
            raise Fail(text(1))
        case "throw":
            raise OSError(text(1))
        case "log":
            logging.info("%s", text(1))
        case "print":
            for _ in range(number(2, 1)):
                print(text(1))
        case "sleep":
            time.sleep(number(1) / 1000)
        case "set":
            state.set(text(1), text(2), ttl=ms(3))
        case "delete":
            state.delete(text(1))
        case "increment":
            state.increment(text(1), number(2, 1))
        case "read_and_add_one":
            count = int(state.get(text(1)) or 0)
            time.sleep(number(2) / 1000)
            state.set(text(1), str(count + 1))
        case "publish":
            streams.publish(text(1), {"text": text(2)})
        case "schedule":
            follow_ups.schedule(text(1), step[2], after=ms(3), id=optional(4), group=optional(5))
        case "cancel":
            follow_ups.cancel(text(1))
        case "sql":
            parameters = [untag(each, task.id) for each in value(2) or []]
            yield describe(sql.execute(step[1], parameters or None, database=optional(3)))
        case "try_sql":
            try:
                yield from take(task, ["sql", *step[1:]])
            except sql.Error as error:
                yield {"sqlstate": error.sqlstate, "message": error.message}
        case name:
            raise Fail(f"no step is named {name}")
