// One attempt: from the `param` to the handler, and from what it does to an outcome.

import { show } from "./console.js";
import { Fail, Retry, Snooze } from "./errors.js";
import { running } from "./host.js";
import { json } from "./json.js";
import { Task } from "./task.js";
import { raceTimers } from "./timers.js";

/** @typedef {{ tag: "done", val: string | undefined } | { tag: "thrown", val: Retry | Snooze | Fail }} Ending */

/**
 * Never throws or rejects. It makes a promise only if the handler does or uses SQL, because each costs more than
 * the rest of this.
 * @param {import("./host.js").Host} host
 * @param {import("../types/index.js").Handler} handler
 * @param {string} param
 * @returns {Ending | Promise<Ending>}
 */
export function attempt(host, handler, param) {
  let task;
  try {
    task = new Task(param);
  } catch (error) {
    return { tag: "thrown", val: new Fail(`bad param: ${error}`, { cause: error }) };
  }
  running.host = host;
  running.sql = undefined;
  try {
    const result = handler(task);
    return isThenable(result) ? raceTimers(result).then(returned, threw) : returned(result);
  } catch (error) {
    return threw(error);
  }
}

/**
 * @param {unknown} value
 * @returns {value is PromiseLike<unknown>}
 */
function isThenable(value) {
  return value !== undefined && typeof Object(value).then === "function";
}

/**
 * @param {unknown} result
 * @returns {Ending | Promise<Ending>}
 */
function returned(result) {
  return running.sql ? running.sql.finish().then(() => done(result), threw) : done(result);
}

/**
 * @param {unknown} result
 * @returns {Ending}
 */
function done(result) {
  running.host = undefined;
  try {
    return { tag: "done", val: result === undefined || result === null ? undefined : json.stringify(result) };
  } catch (error) {
    return { tag: "thrown", val: new Fail(`the result cannot be written as JSON: ${error}`, { cause: error }) };
  }
}

/**
 * @param {unknown} error
 * @returns {Ending}
 */
function threw(error) {
  const isOutcome = error instanceof Retry || error instanceof Snooze || error instanceof Fail;
  const val = isOutcome ? error : new Retry(show(error), { cause: error });
  running.host = undefined;
  return { tag: "thrown", val };
}
