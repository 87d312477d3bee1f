#!/usr/bin/env python3
"""Drives the ondue that stores format 1, and writes what it stored beside this script. See README.md."""

import argparse
import base64
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
QUEUE = "ondue"
PREFIX = "{ondue}:"
FAR = 4_070_908_800_000  # 2099-01-01T00:00:00Z
PAST = 1_577_836_800_000  # 2020-01-01T00:00:00Z
DECADES_MS = 70 * 365 * 86_400_000
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
BLOB = "0123456789" * 210
COMMON_MANIFEST = 'component = "probe.wasm"\ntimeout = "5m"\n'
MANIFESTS = {
    "probe": 'allow_publish = ["events"]\n',
    "other": "",
    "held": "",
    "once": 'delivery = "at-most-once"\n',
    "limited": 'rate = "1/h"\ngroup_rate = "1/h"\n',
}

Step = list[object]


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def wait_for(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 30
    while not holds():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(0.1)


@contextmanager
def process(command: list[str], env: dict[str, str] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command, and ends it with SIGKILL."""
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as child:
        try:
            yield child
        finally:
            child.kill()


class Redis:
    """Just enough of a RESP2 client."""

    def __init__(self, connection: socket.socket) -> None:
        self.stream = connection.makefile("rwb")

    def call(self, *words: bytes | str | int) -> Any:
        parts = [word if isinstance(word, bytes) else str(word).encode() for word in words]
        self.stream.write(b"*%d\r\n" % len(parts) + b"".join(b"$%d\r\n%s\r\n" % (len(part), part) for part in parts))
        self.stream.flush()
        return self.read()

    def read(self) -> Any:
        line = self.stream.readline()
        kind, rest = line[:1], line[1:-2]
        match kind:
            case b"+":
                return rest
            case b":":
                return int(rest)
            case b"$":
                return None if int(rest) < 0 else self.stream.read(int(rest) + 2)[:-2]
            case b"*":
                return [self.read() for _ in range(int(rest))]
        raise SystemExit(f"Redis answered {line!r}")


@contextmanager
def redis_server(directory: Path) -> Iterator[tuple[Redis, int]]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", str(directory)]
    with process(command) as server:
        for _ in range(100):
            with suppress(ConnectionRefusedError):
                connection = socket.create_connection(("127.0.0.1", port))
                break
            time.sleep(0.1)
        else:
            raise SystemExit("redis-server did not start")
        with connection:
            redis = Redis(connection)
            if b"process_id:%d\r\n" % server.pid not in redis.call("INFO", "server"):
                raise SystemExit(f"another server took port {port}")
            yield redis, port


class Queue:
    """The queue, as a user of the command line and a producer see it."""

    def __init__(self, binary: Path, directory: Path, redis: Redis, port: int) -> None:
        self.binary, self.redis = str(binary), redis
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("ONDUE_")} | {
            "ONDUE_REDIS": f"redis://127.0.0.1:{port}",
            "ONDUE_QUEUE": QUEUE,
            "ONDUE_PLUGINS": str(directory / "plugins"),
            "ONDUE_CACHE_DIR": str(directory / "cache"),
            "TZ": "UTC",
        }
        # From this time on, no pending task hangs or fails.
        self.release = now_ms() + 60_000
        self.hang = self.for_now("sleep", 120_000)

    def for_now(self, *step: object) -> Step:
        return ["before_ms", self.release, *step]

    def run(self, *arguments: str, stdin: str = "") -> str:
        command = [self.binary, *arguments]
        ended = subprocess.run(command, env=self.env, input=stdin, capture_output=True, encoding="utf-8", check=False)
        if ended.returncode:
            raise SystemExit(f"ondue {arguments[0]} failed: {ended.stderr}")
        return ended.stdout

    @contextmanager
    def daemon(self, lease: str) -> Iterator[subprocess.Popen[bytes]]:
        with process([self.binary, "run", "--lease", lease, "--log-level", "error"], self.env) as child:
            yield child

    def add(self, task_id: str, *steps: Step, executor: str = "probe", replace: bool = False, **flags: object) -> None:
        options = [f"--{name}={value}" for name, value in flags.items()] + (["--replace"] if replace else [])
        self.run("add", executor, json.dumps(steps, separators=(",", ":")), "--id", task_id, *options)

    def add_together(self, tasks: Iterable[object]) -> None:
        self.run("add", "--file", "-", stdin="".join(json.dumps(task) + "\n" for task in tasks))

    def zadd(self, due_ms: int, *steps: Step, executor: str = "probe", **fields: str) -> None:
        self.redis.call("ZADD", QUEUE, due_ms // 1000, member(executor, steps, fields))

    def tasks(self, state: str) -> list[Any]:
        return [json.loads(line) for line in self.run("list", "--json", "--limit=0", "--state", state).splitlines()]

    def expect(self, state: str, *ids: str, **fields: object) -> None:
        def holds() -> bool:
            return set(ids) <= {task["id"] for task in self.tasks(state) if fields.items() <= task.items()}

        wait_for(f"{', '.join(ids)} to be {state} {fields}", holds)


def member(executor: str, steps: tuple[Step, ...], fields: dict[str, str]) -> str:
    return json.dumps({"triggerExecutor": executor, "param": steps, **fields})


def value(result: object) -> Step:
    return ["value", result]


def in_order() -> Step:
    return ["publish", "events", "$id"]


def fill_lanes(q: Queue) -> None:
    """Kills three daemons under the suspects. Leaves `held` paused, so that its tasks stay in their lanes."""
    for task_id in ("suspect-1", "suspect-2"):
        q.add(task_id, q.hang, value(task_id), executor="held")
    q.add("running-suspect", q.hang, value("running-suspect"))
    suspects = ("suspect-1", "suspect-2", "running-suspect")
    for lost in range(3):
        tokens = set(q.redis.call("HKEYS", PREFIX + "claims"))
        with q.daemon("2s"):
            wait_for_reaping(q, tokens)
            q.expect("running", *suspects)
            if lost == 2:
                conflict(q)


def wait_for_reaping(q: Queue, tokens: set[bytes]) -> None:
    wait_for("the leases to be reaped", lambda: tokens.isdisjoint(q.redis.call("HKEYS", PREFIX + "claims")))


def conflict(q: Queue) -> None:
    ids = ("conflict-1", "conflict-2")
    for task_id in ids:
        steps: list[Step] = [["touch", "contended"], q.for_now("sleep", 3000), ["increment", "contended", 1]]
        q.add(task_id, *steps, value(task_id), executor="held")
    q.expect("running", *ids)
    time.sleep(0.5)  # For both to read.
    q.add("done-conflict-winner", ["set", "contended", "10"], executor="held")
    q.expect("done", "done-conflict-winner")
    q.run("pause", "held")
    q.expect("scheduled", *ids)


def finish_tasks(q: Queue) -> None:
    plain = {f"plain-{n:03}": ("probe", "other")[n % 2] for n in range(300)}
    q.add_together({"executor": executor, "param": [], "id": task_id} for task_id, executor in plain.items())
    q.add("done-result", value({"text": "h\u00e9llo", "n": 1}))
    q.add("done-blob", value(BLOB))
    q.add("done-group", value("done-group"), group="emptied", traceparent=TRACEPARENT)
    q.add("done-after-failures", ["log", "trying"], ["before_attempt", 3, "retry", "not yet", 10], value("third"))
    q.add("done-state", ["set", "forever", "kept"], ["set", "expiring", "kept too", DECADES_MS], ["increment", "n", 3])
    q.add("done-stream", ["publish", "events", "first"], ["publish", "events", "second"])
    q.add("done-rate", executor="limited", group="rated")
    q.zadd(PAST, value("done-member"), taskId="done-member")
    q.zadd(PAST, value("member without an id"))
    q.expect("done", "done-result", "done-blob", "done-group", "done-after-failures", "done-state", "done-stream")
    q.expect("done", "done-rate", "done-member", *plain)

    q.add("cancelled", value("cancelled"), at=FAR)
    q.run("cancel", "cancelled")
    q.zadd(PAST, value("its id is taken"), taskId="done-result")
    q.add("dead-failed", ["log", "about to fail"], ["fail", "for good"])
    q.add("dead-expired", value("dead-expired"), at=PAST, expires="1s")
    q.redis.call("ZADD", QUEUE, PAST // 1000, "not JSON", PAST // 1000, b"\xff\xfe\x00not UTF-8\x80")
    wait_for("four dead tasks", lambda: len(q.tasks("dead")) == 4)
    wait_for("two cancelled tasks", lambda: len(q.tasks("cancelled")) == 2)


def leave_retries(q: Queue) -> None:
    far = q.for_now("retry", "until 2099", FAR - now_ms())
    q.add("retry-far", ["log", "one"], ["print", "two"], ["before_attempt", 2, "retry", "at once", 10], far)
    q.add("retry-due", ["log", "one"], q.for_now("retry", "for a moment", q.release - now_ms()), value("retry-due"))
    q.add("retry-holder", far, group="retrying")
    q.add("retry-behind", value("retry-behind"), group="retrying")
    q.expect("scheduled", "retry-far", attempts=2)
    q.expect("scheduled", "retry-due", "retry-holder", attempts=1)
    q.zadd(PAST, value("paused-member"), executor="held", taskId="paused-member")
    wait_for("the intake", lambda: q.redis.call("ZCARD", QUEUE) == 0)


def leave_running(q: Queue) -> None:
    q.add("running-plain", q.hang, value("running-plain"))
    q.add("running-group", q.hang, in_order(), value("running-group"), group="busy")
    q.add("running-group-behind", in_order(), value("running-group-behind"), group="busy")
    q.add("running-blob", q.hang, value(BLOB))
    q.add("running-once", q.hang, value("running-once"), executor="once")
    q.add("running-cancelling", q.hang, value("running-cancelling"))
    q.add("running-replaced", q.hang, value("original"))
    q.add("running-replaced-blob", q.hang, value("original"))
    shared = {"running-shared": [q.hang, value("running-shared")], "done-shared": []}
    q.add_together({"executor": "probe", "id": task_id, "param": steps} for task_id, steps in shared.items())
    q.expect("done", "done-shared")
    kinds = ("plain", "shared", "group", "blob", "once", "cancelling", "replaced", "replaced-blob", "suspect")
    q.expect("running", *(f"running-{kind}" for kind in kinds))
    q.add("running-replaced", value("replacement"), replace=True)
    q.add("running-replaced-blob", value(BLOB), replace=True)


def leave_waiting(q: Queue) -> None:
    """With no daemon, so that what is due stays."""
    q.add("far", value("far"), at=FAR)
    q.add("far-options", value(BLOB), at=FAR, group="later", expires="1h", traceparent=TRACEPARENT)
    q.add("far-moved", value("far-moved"), at=PAST)
    q.run("move", "far-moved", f"--at={FAR}")
    q.add("overdue", value("overdue"), at=PAST)
    q.add("overdue-blob", value(BLOB), at=PAST)
    q.add("overdue-traceparent", value("overdue-traceparent"), at=PAST, traceparent=TRACEPARENT)
    q.add("overdue-reads-state", ["get", "forever"], ["get", "expiring"], ["get", "n"], at=PAST)
    q.add("expires-far", value("expires-far"), at=PAST, expires=f"{(FAR - PAST) // 1000}s")
    q.add("expires-past", value("expires-past"), at=PAST, expires="1s")
    # Out of order, and the last two are due together.
    for n, second in ((2, 2), (1, 1), (3, 3), (4, 3)):
        q.add(f"line-{n}", in_order(), value(f"line-{n}"), group="line", at=PAST + second * 1000)
    q.add("paused", value("paused"), executor="held", at=PAST)
    q.add("deleted", executor="gone", at=PAST)
    q.run("delete", "deleted")

    q.run("pause", "--intake")
    q.zadd(FAR, value("incoming without an id"))
    q.zadd(FAR, value("incoming-far"), taskId="incoming-far")
    q.zadd(PAST, value("incoming-due"), taskId="incoming-due")
    q.run("cron", "add", "yearly", "0 0 1 1 *", "other", '[["value","yearly"]]', "--tz=Europe/Berlin", "--missed=skip")


def pairs(flat: list[bytes]) -> list[tuple[bytes, bytes]]:
    return list(zip(flat[::2], flat[1::2], strict=True))


def restoring_commands(redis: Redis, key: bytes) -> Iterator[tuple[str, list[bytes]]]:
    match redis.call("TYPE", key):
        case b"hash":
            yield "HSET", [word for pair in sorted(pairs(redis.call("HGETALL", key))) for word in pair]
        case b"zset":
            scored = pairs(redis.call("ZRANGE", key, 0, -1, "WITHSCORES"))
            yield "ZADD", [word for name, score in scored for word in (score, name)]
        case b"set":
            yield "SADD", sorted(redis.call("SMEMBERS", key))
        case b"string":
            yield "SET", [redis.call("GET", key)]
        case b"stream":
            for entry_id, fields in redis.call("XRANGE", key, "-", "+"):
                yield "XADD", [entry_id, *fields]
        case kind:
            raise SystemExit(f"{key!r} is a {kind!r}")


def dump(redis: Redis) -> str:
    def encode(data: bytes) -> str:
        return base64.b64encode(data).decode()

    lines = [
        {"key": encode(key), "command": command, "arguments": [encode(word) for word in arguments]}
        for key in sorted(redis.call("KEYS", "*"))
        if not key.startswith(f"{PREFIX}receipt:".encode())
        for command, arguments in restoring_commands(redis, key)
    ]
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


def restore(redis: Redis, text: str) -> None:
    redis.call("FLUSHALL")
    for line in map(json.loads, text.splitlines()):
        redis.call(line["command"], *map(base64.b64decode, [line["key"], *line["arguments"]]))


def fill(q: Queue, has_noop: bool) -> None:
    fill_lanes(q)
    tokens = set(q.redis.call("HKEYS", PREFIX + "claims"))
    with q.daemon("5s") as daemon:
        if has_noop:
            q.add("done-no-result", executor="noop")
            q.expect("done", "done-no-result", result=None)
        finish_tasks(q)
        leave_retries(q)
        wait_for_reaping(q, tokens)
        leave_running(q)
        daemon.send_signal(signal.SIGSTOP)
        q.run("cancel", "running-cancelling")
    if now_ms() >= q.release:
        raise SystemExit("that took over a minute, so tasks that should hang or fail may have finished")
    leave_waiting(q)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ondue", type=Path, help="the binary of commit 17ca33b")
    parser.add_argument("probe", type=Path, help="probe.wasm")
    parser.add_argument("noop", type=Path, nargs="?", help="noop.wasm, for a done task without a result")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plugins = directory / "plugins"
        plugins.mkdir()
        shutil.copy(arguments.probe, plugins / "probe.wasm")
        if arguments.noop:
            shutil.copy(arguments.noop, plugins / "noop.wasm")
        for executor, manifest in MANIFESTS.items():
            (plugins / f"{executor}.toml").write_text(COMMON_MANIFEST + manifest)
        redis, port = stack.enter_context(redis_server(directory))
        q = Queue(arguments.ondue.resolve(), directory, redis, port)
        fill(q, has_noop=bool(arguments.noop))

        # The listings are of the restored dump, once its leases have run out and its daemons count as gone.
        text = dump(redis)
        restore(redis, text)
        gone = max(float(score) for _, score in pairs(redis.call("ZRANGE", PREFIX + "daemons", 0, -1, "WITHSCORES")))
        time.sleep(max(max(q.release, gone) - now_ms(), 0) / 1000 + 2)
        files = {
            "dump.jsonl": text,
            "tasks.jsonl": q.run("list", "--json", "--limit", "0"),
            "stats.json": q.run("stats", "--json"),
            "crons.jsonl": q.run("cron", "list", "--json"),
        }
        if dump(redis) != text:
            raise SystemExit("the dump does not restore to the same data")
    for name, content in files.items():
        (HERE / name).write_text(content, encoding="utf-8")


if __name__ == "__main__":
    main()
