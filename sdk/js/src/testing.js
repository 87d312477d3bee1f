// Running a handler in a plain test, with no Wasm, Redis or network. types/testing.d.ts documents it.

import { captureConsole } from "./console.js";
import { Refused } from "./errors.js";
import { running } from "./host.js";
import { json } from "./json.js";
import { attempt } from "./run.js";
import { FakeDatabases } from "./sql/fake.js";

/** @import { Handler } from "../types/index.js" */
/** @import { Answer, Daemon as Declared, Scheduled, Settings } from "../types/testing.js" */

/** @implements {Declared} */
export class Daemon {
  id = "test-task";
  queue = "ondue";
  executor = "test";
  /** @type {string | undefined} */
  group;
  attempt = 1;
  maxAttempts = 36;
  firstDue = new Date();
  deadline = new Date(Date.now() + 30_000);
  idempotencyKey = "test-key";
  /** @type {string | undefined} */
  message;

  config = /** @type {Declared["config"]} */ ({});
  secrets = /** @type {Declared["secrets"]} */ ({});
  replies = /** @type {Declared["replies"]} */ ([]);
  requests = /** @type {Declared["requests"]} */ ([]);
  logs = /** @type {Declared["logs"]} */ ([]);

  databases = /** @type {Declared["databases"]} */ ({ main: "postgres" });
  answers = /** @type {Declared["answers"]} */ ([]);
  statements = /** @type {Declared["statements"]} */ ([]);

  state = /** @type {Declared["state"]} */ ({});
  scheduled = /** @type {Declared["scheduled"]} */ ([]);
  cancelled = /** @type {Declared["cancelled"]} */ ([]);
  published = /** @type {Declared["published"]} */ ([]);

  /** @param {Settings} [settings] */
  constructor(settings) {
    Object.assign(this, settings);
  }

  /** @param {number} status */
  reply(status, body = "") {
    this.replies.push(new Response(body || null, { status }));
    return this;
  }

  /** @param {Answer} answer */
  answer(answer) {
    this.answers.push(answer);
    return this;
  }

  /**
   * @template Param
   * @param {Handler<Param>} handler
   * @param {Param} [param]
   */
  async run(handler, param) {
    if (running.host) throw new Error("runs cannot overlap: await each one");
    /** @type {Effects} */
    const effects = { state: new Map(Object.entries(this.state)), scheduled: [], cancelled: [], published: [] };
    const [realFetch, restoreConsole] = [globalThis.fetch, captureConsole()];
    globalThis.fetch = async (input, init) => {
      this.requests.push(new Request(input, init));
      const reply = this.replies.shift() ?? new TypeError("the test has no reply left");
      if (reply instanceof Error) throw reply;
      return reply;
    };
    try {
      const sql = new FakeDatabases(this);
      const host = { ...hostOf(this, effects), sql };
      const ending = await attempt(host, /** @type {Handler} */ (handler), json.stringify(param));
      if (ending.tag === "thrown") throw ending.val;
      sql.commit();
      this.state = Object.fromEntries(effects.state);
      this.scheduled.push(...effects.scheduled);
      this.cancelled.push(...effects.cancelled);
      this.published.push(...effects.published);
      return ending.val === undefined ? undefined : json.parse(ending.val);
    } finally {
      globalThis.fetch = realFetch;
      restoreConsole();
    }
  }
}

/** @typedef {Pick<Declared, "scheduled" | "cancelled" | "published"> & { state: Map<string, string> }} Effects */

/**
 * @param {Daemon} daemon
 * @param {Effects} effects
 * @returns {Omit<import("./host.js").Host, "sql">}
 */
function hostOf(daemon, { state, scheduled, cancelled, published }) {
  return {
    task: {
      id: () => daemon.id,
      queue: () => daemon.queue,
      executor: () => daemon.executor,
      group: () => daemon.group,
      attempt: () => daemon.attempt,
      maxAttempts: () => daemon.maxAttempts,
      firstDueMs: () => BigInt(daemon.firstDue.getTime()),
      deadlineMs: () => BigInt(daemon.deadline.getTime()),
      idempotencyKey: () => daemon.idempotencyKey,
      message: () => daemon.message,
    },
    log: { write: (_, message) => void daemon.logs.push(message) },
    config: {
      get: (name) => new Map(Object.entries(daemon.config)).get(name),
      secret: (name) => new Map(Object.entries(daemon.secrets)).get(name),
      hasSecret: (name) => Object.keys(daemon.secrets).some((known) => `${known}/`.startsWith(`${name}/`)),
    },
    state: {
      get: (key) => state.get(key),
      set: (key, value) => void state.set(key, value),
      delete: (key) => void state.delete(key),
      increment(key, by) {
        const value = state.get(key) ?? "0";
        const sum = /^-?\d+$/.test(value) ? BigInt(value) + by : undefined;
        if (sum === undefined || BigInt.asIntN(64, sum) !== sum) {
          throw new Refused(`the state key "${key}" is not an integer, or would overflow`);
        }
        state.set(key, String(sum));
      },
    },
    followUps: {
      schedule({ executor, param, due, id, group, expiresMs }) {
        /** @type {Scheduled} */
        const followUp = { executor, param: json.parse(param) };
        if (due.tag === "at-ms") followUp.at = new Date(Number(due.val));
        else if (due.val > 0) followUp.afterMs = Number(due.val);
        if (id !== undefined) followUp.id = id;
        if (group !== undefined) followUp.group = group;
        if (expiresMs !== undefined) followUp.expiresMs = Number(expiresMs);
        scheduled.push(followUp);
      },
      cancel: (id) => void cancelled.push(id),
    },
    streams: { publish: (stream, fields) => void published.push({ stream, fields: Object.fromEntries(fields) }) },
  };
}
