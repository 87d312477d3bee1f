// The component's export. It runs at build time, before the project's modules.

import * as config from "ondue:executor/config@1.1.0";
import * as followUps from "ondue:executor/follow-ups@1.1.0";
import * as log from "ondue:executor/log@1.1.0";
import * as sql from "ondue:executor/sql@1.1.0";
import * as state from "ondue:executor/state@1.1.0";
import * as streams from "ondue:executor/streams@1.1.0";
import * as task from "ondue:executor/task@1.1.0";

import { captureConsole } from "./console.js";
import { Retry, Snooze } from "./errors.js";
import { attempt } from "./run.js";
import { captureTimers, clearTimers } from "./timers.js";
import { millis } from "./values.js";

const host = { config, followUps, log, sql, state, streams, task };
const WARM_UP_PARAMS = ['{"text":"a","number":1.5,"list":[1,null]}', '{"id":1000000000000000001}'];
const WARM_UP_ROUNDS = 20;

captureConsole();
captureTimers();
await warmUp();

/** What the engine compiles and caches on a function's first calls goes into the snapshot, and no task repeats it. */
async function warmUp() {
  /** @type {import("../types/index.js").Handler[]} */
  const handlers = [() => {}, async ({ param }) => param];
  for (let round = 0; round < WARM_UP_ROUNDS; round++) {
    for (const handle of handlers) for (const param of WARM_UP_PARAMS) await serve(handle).run(param);
  }
}

/** @param {import("../types/index.js").Handler} handle */
export function serve(handle) {
  if (typeof handle !== "function") throw new TypeError("the main module's default export must be a function");
  return {
    /** @param {string} param */
    run(param) {
      // A promise that the last task did not await may have started one since.
      clearTimers();
      const ending = attempt(host, handle, param);
      return ending instanceof Promise ? ending.then(finish) : finish(ending);
    },
  };
}

/** @param {import("./run.js").Ending} ending */
function finish(ending) {
  clearTimers();
  return ending.tag === "done" ? ending : outcomeOf(ending.val);
}

/** @param {Error} error */
function outcomeOf(error) {
  if (error instanceof Snooze) return { tag: "snooze", val: millis(error.waitMs) };
  if (error instanceof Retry) {
    const afterMs = error.afterMs === undefined ? undefined : millis(error.afterMs);
    return { tag: "retry", val: { reason: error.message, afterMs } };
  }
  return { tag: "fail", val: error.message };
}
