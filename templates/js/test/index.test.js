// The executor's tests, which need no Wasm and no Redis.

import assert from "node:assert/strict";
import { test } from "node:test";

import { Daemon } from "ondue-sdk/testing";

import handle from "../src/index.js";

test("it greets and counts", async () => {
  const daemon = new Daemon();
  assert.deepEqual(await daemon.run(handle, { name: "Ada" }), { greeting: "Hello, Ada!" });
  assert.deepEqual(daemon.state, { greetings: "1" });
});
