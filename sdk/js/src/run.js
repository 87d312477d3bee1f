// One attempt: from the `param` to the handler, and from what it does to an outcome.

import { show } from "./console.js";
import { Fail, Retry, Snooze } from "./errors.js";
import { running } from "./host.js";
import { json } from "./json.js";
import { Task } from "./task.js";

/**
 * Gives the result's JSON, or rejects with `Retry`, `Snooze` or `Fail` and nothing else.
 * @param {import("./host.js").Host} host
 * @param {import("../types/index.js").Handler} handler
 * @param {string} param
 */
export async function attempt(host, handler, param) {
  let task, result;
  try {
    task = new Task(param);
  } catch (error) {
    throw new Fail(`bad param: ${error}`, { cause: error });
  }
  running.host = host;
  try {
    result = await handler(task);
  } catch (error) {
    if (error instanceof Retry || error instanceof Snooze || error instanceof Fail) throw error;
    throw new Retry(show(error), { cause: error });
  } finally {
    running.host = undefined;
  }
  try {
    return result === undefined || result === null ? undefined : json.stringify(result);
  } catch (error) {
    throw new Fail(`the result cannot be written as JSON: ${error}`, { cause: error });
  }
}
