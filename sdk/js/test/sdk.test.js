// The SDK's behaviour, through its test double.

import assert from "node:assert/strict";
import { test } from "node:test";

import { Fail, Refused, Retry, Snooze, config, followUps, json, state, streams } from "../src/index.js";
import { framesOf } from "../src/stack.js";
import { Daemon } from "../src/testing.js";

const ID = 1893456789012345679n;

test("a long integer is read as a bigint, and nothing else changes", () => {
  const text = `{"id":${ID},"list":[-${ID},9007199254740991,0.1234567890123456],"text":"\\"${ID}","__proto__":${ID}}`;
  const value = json.parse(text);
  assert.deepEqual([value.id, value.list, value.text], [ID, [-ID, 9007199254740991, 0.1234567890123456], `"${ID}`]);
  assert.equal(json.stringify(value), text);
});

test("a long integer is found alone, deep down, and beyond a number's range", () => {
  assert.equal(json.parse(`-${ID}`), -ID);
  assert.deepEqual(json.parse('[{"a":[1]},{"b":[null,9007199254740992]}]'), [{ a: [1] }, { b: [null, 2n ** 53n] }]);
  assert.deepEqual(json.parse(`[${10n ** 400n},1e30]`), [10n ** 400n, 1e30]);
});

test("a string that looks like the writer's own mark stays a string", () => {
  assert.equal(json.stringify(["bigint0:1", 2n]), '["bigint0:1",2]');
});

test("a rounded id is refused in a result and in a follow-up", async () => {
  await assert.rejects(
    new Daemon().run(({ param }) => Number(param), ID),
    (error) => error instanceof Fail && /may have been rounded/.test(error.message),
  );
  await assert.rejects(
    new Daemon().run(({ param }) => followUps.schedule("next", Number(param)), ID),
    /may have been rounded/,
  );
});

test("an exception is a retry with its message first, its stack and its cause", async () => {
  const explode = () => {
    throw new RangeError("too far", { cause: new Error("the root") });
  };
  await assert.rejects(new Daemon().run(explode), (error) => {
    assert.ok(error instanceof Retry);
    assert.match(error.message, /^RangeError: too far\n +at explode .*caused by Error: the root/s);
    return true;
  });
});

test("frames of the bundle name the project's files, and leave out the SDK's", () => {
  const places = { files: ["src/index.ts"], lines: [null, [0, 7]] };
  const stack = ["set@ondue-bundle.js:1:1", "async*handle@ondue-bundle.js:2:9", "run@initializer.js:2:1", ""];
  assert.deepEqual(framesOf(places, stack), ["    at handle (src/index.ts:7)"]);
});

test("effects are kept only when the attempt is done", async () => {
  const handle = ({ param }) => {
    state.increment("runs");
    state.delete("old");
    followUps.schedule("next", { id: ID }, { afterMs: 0.5, id: "a" });
    followUps.cancel("b");
    streams.publish("orders", { runs: state.get("runs") });
    if (param) throw new Snooze(60_000);
  };
  const daemon = new Daemon({ state: { old: "x" } });
  const effects = () => [daemon.state, daemon.scheduled, daemon.cancelled, daemon.published];
  await assert.rejects(daemon.run(handle, true), { name: "Snooze", waitMs: 60_000 });
  assert.deepEqual(effects(), [{ old: "x" }, [], [], []]);

  assert.equal(await daemon.run(handle, false), undefined);
  assert.deepEqual(effects(), [
    { runs: "1" },
    [{ executor: "next", param: { id: ID }, afterMs: 1, id: "a" }],
    ["b"],
    [{ stream: "orders", fields: { runs: "1" } }],
  ]);
});

test("a bad call throws in the handler", async () => {
  const calls = [
    [() => state.set("key", 1), TypeError],
    [() => state.increment("key", 2n ** 63n), RangeError],
    [() => new Snooze(NaN), TypeError],
    [() => config.require("toString"), Refused],
    [() => fetch("https://example.com/"), TypeError],
  ];
  for (const [call, cause] of calls) {
    await assert.rejects(new Daemon().run(call), (error) => error instanceof Retry && error.cause instanceof cause);
  }
});

test("requests and logs are recorded, and the globals are put back", async () => {
  const before = [fetch, console.log];
  const daemon = new Daemon({ attempt: 2, config: { url: "https://example.com/" } }).reply(200, "pong");
  const result = await daemon.run(async (task) => {
    console.log("attempt %d", task.attempt, { id: task.param, tags: new Set(["a"]) });
    return (await fetch(config.require("url"), { method: "POST", body: task.rawParam })).text();
  }, ID);
  assert.equal(result, "pong");
  assert.deepEqual(daemon.logs, [`attempt 2 { id: ${ID}, tags: ["a"] }`]);
  assert.equal(await daemon.requests[0].text(), `${ID}`);
  assert.deepEqual([fetch, console.log], before);
});

test("a call outside a task says where it belongs", () => {
  assert.throws(() => config.get("url"), /inside the handler/);
});
