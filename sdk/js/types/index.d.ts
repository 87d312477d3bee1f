// The SDK's public interface. Durations are milliseconds.

export { SqlError, sql } from "./sql.js";
export type { Fragment, Parameter, Rows, Sql, Statement, Typed } from "./sql.js";

/**
 * An executor: the default export of the project's main module.
 *
 * Returning is done, and the value is the task's result. Throwing {@link Retry}, {@link Snooze} or {@link Fail} makes
 * the other outcomes, and anything else that is thrown is a retry.
 */
export type Handler<Param = unknown> = (task: Task<Param>) => unknown;

export interface Task<Param = unknown> {
  /** Read by {@link json.parse}, so a long id is a `bigint`. Nothing checks it against `Param`. */
  readonly param: Param;
  /** The JSON as the producer wrote it. */
  readonly rawParam: string;
  readonly id: string;
  readonly queue: string;
  readonly executor: string;
  readonly group: string | undefined;
  /** Counts from 1. */
  readonly attempt: number;
  readonly maxAttempts: number;
  /** When the first attempt was due. */
  readonly firstDue: Date;
  /** When this attempt will be stopped. */
  readonly deadline: Date;
  /** New for each task and each replacement, and the same on every attempt. Send it with what cannot be undone. */
  readonly idempotencyKey: string;
  /** For a task that came through the sorted set, the producer's whole JSON message. */
  readonly message: string | undefined;
}

/** Run again if attempts are left, after this wait or else the manifest's backoff. */
export class Retry extends Error {
  constructor(reason: string, options?: { afterMs?: number | undefined; cause?: unknown });
  readonly afterMs: number | undefined;
}

/** Run again after this wait, at no cost in attempts. */
export class Snooze extends Error {
  constructor(waitMs: number);
  readonly waitMs: number;
}

/** The task is dead. */
export class Fail extends Error {}

/** The daemon refused a call. The message names the limit, or the manifest line that would allow it. */
export class Refused extends Error {}

/** The manifest's `[config]` and `[secrets]`. */
export const config: {
  /** A value that is not a string in the manifest comes as JSON. */
  get(name: string): string | undefined;
  /** Like `get`, but throws {@link Refused}. Uncaught, that retries the task, which so waits for the mend. */
  require(name: string): string;
  /** A file in a directory of secrets is named `<secret>/<file>`. */
  secret(name: string): string | undefined;
  /** Whether the manifest has this secret, be it one value or a directory. */
  hasSecret(name: string): boolean;
};

/** The executor's own key-value store. An attempt sees its own writes; others see them once it is done. */
export const state: {
  /** If the value has changed by the time that the attempt is done, the task runs again. */
  get(key: string): string | undefined;
  set(key: string, value: string, options?: { ttlMs?: number | undefined }): void;
  delete(key: string): void;
  /** Adds `by`, or 1, to a decimal integer, or to zero. It reads nothing, so it never conflicts. */
  increment(key: string, by?: number | bigint): void;
};

/** A follow-up is due at once unless `afterMs` or `at` says otherwise. */
export interface FollowUpOptions {
  afterMs?: number | undefined;
  at?: Date | undefined;
  /** It replaces any task that has this id. */
  id?: string | undefined;
  group?: string | undefined;
  /** It is dead if it has not started this long after its due time. */
  expiresMs?: number | undefined;
}

/** Tasks of the executors in the manifest's `allow_schedule`, added or cancelled when the attempt is done. */
export const followUps: {
  schedule(executor: string, param?: unknown, options?: FollowUpOptions): void;
  /** Does nothing if no such task is pending. */
  cancel(id: string): void;
};

/** The Redis streams in the manifest's `allow_publish`. */
export const streams: {
  /** Adds a message to `{<queue>}:stream:<name>` when the attempt is done. */
  publish(name: string, fields: Record<string, string>): void;
};

/** JSON that keeps long ids whole, for HTTP bodies and state as well. */
export const json: {
  /** An integer that a `number` cannot hold exactly becomes a `bigint`. */
  parse(text: string): unknown;
  /** Writes a `bigint` as a JSON number, and throws on a `number` that looks like a rounded id. */
  stringify(value: unknown): string;
};
