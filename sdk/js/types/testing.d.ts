// The public interface of the test double.

import type { FollowUpOptions, Handler } from "./index.js";

/** A follow-up, with the options that were given. */
export interface Scheduled extends FollowUpOptions {
  executor: string;
  param: unknown;
}

/** What a statement gives: its rows; its count and more; or an error, such as a `SqlError`. */
export type Answer = object[] | { rows?: object[]; count?: number; lastInsertId?: number | bigint } | Error;

export type Settings = Partial<Omit<Daemon, "answer" | "reply" | "run">>;

/** Stands in for the daemon, and grants everything. Set its fields, await `run`, and read them. */
export class Daemon {
  constructor(settings?: Settings);

  id: string;
  queue: string;
  executor: string;
  group: string | undefined;
  attempt: number;
  maxAttempts: number;
  firstDue: Date;
  deadline: Date;
  idempotencyKey: string;
  message: string | undefined;

  config: Record<string, string>;
  secrets: Record<string, string>;
  /** Each `fetch` takes the next. With none left it meets a network error. */
  replies: (Response | Error)[];
  requests: Request[];
  logs: string[];

  /** At first there is one, `main`, on PostgreSQL. */
  databases: Record<string, "postgres" | "mysql">;
  /** Each statement takes the next, but for those that manage savepoints. With none left it throws. */
  answers: Answer[];
  /** Every statement that was sent, whatever the outcome. */
  statements: { database: string; text: string; parameters: unknown[] }[];

  /** This and the rest change only when an attempt is done. Nothing expires here. */
  state: Record<string, string>;
  scheduled: Scheduled[];
  cancelled: string[];
  published: { stream: string; fields: Record<string, string> }[];

  /** Adds a canned response. */
  reply(status: number, body?: string): this;
  /** Adds a canned answer to a statement. */
  answer(answer: Answer): this;
  /** Makes one attempt. Gives the result, read back from its JSON, or rejects with `Retry`, `Snooze` or `Fail`. */
  run<Param>(handler: Handler<Param>, param?: Param): Promise<unknown>;
}
