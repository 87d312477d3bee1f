"""The SDK's behaviour, through its test double."""

import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal, NotRequired, TypedDict

import pytest

from ondue import Fail, Refused, Retry, Snooze, Task, config, follow_ups, http, state, streams
from ondue._values import from_json
from ondue.testing import Daemon

ID = 1893456789012345679


class Line(TypedDict):
    price: float
    note: NotRequired[str | None]


@dataclass
class Order:
    id: int
    kind: Literal["sale", "refund"] = "sale"
    lines: list[Line] = field(default_factory=list)


def echo_order(task: Task[Order]):
    return task.param


def test_a_param_is_read_as_its_annotation_and_keeps_a_long_id():
    result = Daemon().run(echo_order, {"id": ID, "lines": [{"price": ID}], "other": 1})
    assert result == {"id": ID, "kind": "sale", "lines": [{"price": ID}]}


@pytest.mark.parametrize(
    ("param", "reason"),
    [
        ([], "bad param: expected an object, not an array"),
        ({}, "bad param: missing field `id`"),
        ({"id": True}, "bad param at id: expected an integer, not a boolean"),
        ({"id": 1, "kind": "gift"}, "bad param at kind: expected one of ['sale', 'refund']"),
        (
            {"id": 1, "lines": [{"price": 1, "note": 2}]},
            "bad param at lines[0].note: expected a string, not an integer",
        ),
    ],
)
def test_a_param_that_does_not_fit_fails_with_its_path(param, reason):
    with pytest.raises(Fail) as failure:
        Daemon().run(echo_order, param)
    assert failure.value.reason == reason


def test_a_handler_that_could_never_run_is_refused():
    def dated(task: Task[datetime]): ...
    async def waiting(task): ...

    with pytest.raises(TypeError, match="cannot be read as"):
        Daemon().run(dated)
    with pytest.raises(TypeError, match="not async"):
        Daemon().run(waiting)


def test_an_exception_is_a_retry_with_its_message_first_and_its_stack():
    def divide(task):
        return 1 / 0

    with pytest.raises(Retry) as retry:
        Daemon().run(divide)
    assert retry.value.reason.startswith("ZeroDivisionError: division by zero\n")
    assert "in divide" in retry.value.reason


@pytest.mark.parametrize("result", [float("nan"), {1}])
def test_a_result_that_is_not_json_fails(result):
    with pytest.raises(Fail, match="cannot be written as JSON"):
        Daemon().run(lambda task: result)


def test_effects_are_kept_only_when_the_attempt_is_done():
    at = datetime(2030, 1, 1, tzinfo=UTC)

    def handle(task):
        state.increment("runs")
        state.delete("old")
        follow_ups.schedule("next", {"id": ID}, at=at, id="a", expires=1.5)
        follow_ups.cancel("b")
        streams.publish("orders", {"runs": state.get("runs")})
        if task.param:
            raise Snooze(60)

    daemon = Daemon(state={"old": "x"})
    with pytest.raises(Snooze) as snooze:
        daemon.run(handle, True)
    assert snooze.value.wait == timedelta(minutes=1)
    assert (daemon.state, daemon.scheduled, daemon.cancelled, daemon.published) == ({"old": "x"}, [], [], [])

    assert daemon.run(handle, False) is None
    assert (daemon.state, daemon.cancelled, daemon.published) == ({"runs": "1"}, ["b"], [("orders", {"runs": "1"})])
    [next_task] = daemon.scheduled
    assert (next_task.param, next_task.due, next_task.expires) == ({"id": ID}, at, timedelta(seconds=1.5))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: state.set("key", 1), TypeError),  # type: ignore[arg-type]
        (lambda: state.get("\ud800"), UnicodeEncodeError),
        (lambda: state.increment("key", 2**63), OverflowError),
        (lambda: follow_ups.schedule("next", at=datetime(2030, 1, 1)), ValueError),
        (lambda: config.require("url"), Refused),
        (lambda: http.get("example.com"), http.Invalid),
        (lambda: http.get("https://example.com"), http.NetworkError),
    ],
)
def test_a_bad_call_raises_in_the_handler(call, cause):
    with pytest.raises(Retry) as retry:
        Daemon().run(lambda task: call())
    assert isinstance(retry.value.__cause__, cause)


def test_requests_and_logs_are_recorded():
    def handle(task):
        logging.info("attempt %d", task.attempt)
        return http.post(config.require("url"), json=task.param, headers={"Key": config.secret("key")}).json()

    daemon = Daemon(attempt=2, config={"url": "https://example.com/"}, secrets={"key": "k"}).reply(200, "[1]")
    assert daemon.run(handle, ID) == [1]
    assert daemon.logs == ["attempt 2"]
    assert daemon.requests[0].json() == ID
    assert daemon.requests[0].headers == {"key": "k", "content-type": "application/json", "content-length": "19"}


def test_a_call_outside_a_task_says_where_it_belongs():
    with pytest.raises(RuntimeError, match="inside `handle`"):
        config.get("url")


def test_json_may_have_white_space_around_it_and_nothing_else():
    assert from_json(f"[{ID}]") == from_json(f" [{ID}]") == from_json(f"[{ID}]\n") == [ID]
    for source in ("", "[1] 2", "[1"):
        with pytest.raises(ValueError, match="line 1"):
            from_json(source)
