// The conformance executor, which takes the same steps as tests/guests/probe.

import escapeRegExp from "escape-string-regexp";
import { Fail, Retry, Snooze, config, followUps, state, streams, type Task } from "ondue-sdk";

import { runSql, trySql } from "./probe-sql.js";

let runs = 0;

export default async function handle(task: Task<unknown[][]>): Promise<unknown[]> {
  if (!Array.isArray(task.param) || !task.param.every(Array.isArray)) {
    throw new Fail("bad param: expected an array of steps");
  }
  runs++;
  const results = [];
  for (const step of task.param) {
    const result = await take(task, step);
    if (result !== undefined) results.push(result);
  }
  return results;
}

const sleep = (ms = 0): Promise<void> => new Promise((resolve) => setTimeout(resolve, ms));

async function take(task: Task, step: unknown[]): Promise<unknown> {
  const optional = (at: number): string | undefined => {
    const value = step[at];
    return typeof value === "string" ? value.replaceAll("$id", () => task.id) : undefined;
  };
  const text = (at: number): string => optional(at) ?? "";
  const number = (at: number): number | undefined => (typeof step[at] === "number" ? step[at] : undefined);

  switch (step[0]) {
    case "now_us":
      return Date.now() * 1000;
    case "info":
      return {
        id: task.id,
        queue: task.queue,
        executor: task.executor,
        group: task.group ?? null,
        attempt: task.attempt,
        max_attempts: task.maxAttempts,
        key: task.idempotencyKey,
        first_due_ms: task.firstDue.getTime(),
        deadline_ms: task.deadline.getTime(),
        message: task.message ?? null,
      };
    case "value":
      return step[1];
    case "runs":
      return runs;
    case "random":
      return String(Math.random());
    case "randoms":
      return [String(Math.random()), crypto.randomUUID(), crypto.getRandomValues(new Uint32Array(4)).join("-")];
    case "dependency":
      return escapeRegExp("a.b") === "a\\.b";
    case "config":
      return config.get(text(1)) ?? null;
    case "has_secret":
      return config.hasSecret(text(1));
    case "secret_length": {
      const secret = config.secret(text(1));
      return secret === undefined ? null : new TextEncoder().encode(secret).length;
    }
    case "get":
      return state.get(text(1)) ?? null;
    case "http": {
      const response = await fetch(text(2), { method: text(1), body: text(3) || null });
      return [response.status, new TextDecoder().decode((await response.arrayBuffer()).slice(0, 200))];
    }
    case "sql":
      return runSql(task, step);
    case "try_sql":
      return trySql(task, step);
    case "before_attempt":
      return task.attempt < (number(1) ?? 0) ? take(task, step.slice(2)) : undefined;
    case "before_ms":
      return Date.now() < (number(1) ?? 0) ? take(task, step.slice(2)) : undefined;

    case "retry":
      throw new Retry(text(1), { afterMs: number(2) });
    case "snooze":
      throw new Snooze(number(1) ?? 0);
    case "fail":
      throw new Fail(text(1));
    case "throw":
      throw new Error(text(1));
    case "log":
      return console.info(text(1));
    case "print":
      for (let left = number(2) ?? 1; left > 0; left--) console.log(text(1));
      return;
    case "sleep":
      return sleep(number(1));

    case "set":
      return state.set(text(1), text(2), { ttlMs: number(3) });
    case "delete":
      return state.delete(text(1));
    case "increment":
      return state.increment(text(1), typeof step[2] === "bigint" ? step[2] : number(2));
    case "read_and_add_one": {
      const count = BigInt(state.get(text(1)) ?? 0);
      await sleep(number(2));
      return state.set(text(1), String(count + 1n));
    }
    case "publish":
      return streams.publish(text(1), { text: text(2) });
    case "schedule":
      return followUps.schedule(text(1), step[2], { afterMs: number(3), id: optional(4), group: optional(5) });
    case "cancel":
      return followUps.cancel(text(1));
    default:
      throw new Fail(`no step is named ${step[0]}`);
  }
}
