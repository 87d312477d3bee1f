// The public interface of the test double.

import type { FollowUpOptions, Handler } from "./index.js";

/** A follow-up, with the options that were given. */
export interface Scheduled extends FollowUpOptions {
  executor: string;
  param: unknown;
}

export type Settings = Partial<Omit<Daemon, "reply" | "run">>;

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

  /** This and the rest change only when an attempt is done. Nothing expires here. */
  state: Record<string, string>;
  scheduled: Scheduled[];
  cancelled: string[];
  published: { stream: string; fields: Record<string, string> }[];

  /** Adds a canned response. */
  reply(status: number, body?: string): this;
  /** Makes one attempt. Gives the result, read back from its JSON, or rejects with `Retry`, `Snooze` or `Fail`. */
  run<Param>(handler: Handler<Param>, param?: Param): Promise<unknown>;
}
