// The component's export. It runs at build time, before the project's modules.

import * as config from "ondue:executor/config@1.0.0";
import * as followUps from "ondue:executor/follow-ups@1.0.0";
import * as log from "ondue:executor/log@1.0.0";
import * as state from "ondue:executor/state@1.0.0";
import * as streams from "ondue:executor/streams@1.0.0";
import * as task from "ondue:executor/task@1.0.0";

import { captureConsole } from "./console.js";
import { Retry, Snooze } from "./errors.js";
import { attempt } from "./run.js";
import { captureTimers, withTimers } from "./timers.js";
import { millis } from "./values.js";

const host = { config, followUps, log, state, streams, task };

captureConsole();
captureTimers();

/** @param {import("../types/index.js").Handler} handle */
export function serve(handle) {
  if (typeof handle !== "function") throw new TypeError("the main module's default export must be a function");
  /** @type {import("../types/index.js").Handler} */
  const timed = (task) => withTimers(() => handle(task));
  return {
    /** @param {string} param */
    run: (param) => attempt(host, timed, param).then((val) => ({ tag: "done", val }), outcomeOf),
  };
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
