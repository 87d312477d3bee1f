// The WIT's imports as componentize-js presents them. A refusal is thrown, with its text in `payload`.

declare module "ondue:executor/task@1.1.0" {
  export function id(): string;
  export function queue(): string;
  export function executor(): string;
  export function group(): string | undefined;
  export function attempt(): number;
  export function maxAttempts(): number;
  export function firstDueMs(): bigint;
  export function deadlineMs(): bigint;
  export function idempotencyKey(): string;
  export function message(): string | undefined;
}

declare module "ondue:executor/log@1.1.0" {
  export function write(level: "trace" | "debug" | "info" | "warn" | "error", message: string): void;
}

declare module "ondue:executor/config@1.1.0" {
  export function get(name: string): string | undefined;
  export function secret(name: string): string | undefined;
  export function hasSecret(name: string): boolean;
}

declare module "ondue:executor/state@1.1.0" {
  export function get(key: string): string | undefined;
  export function set(key: string, value: string, ttlMs: bigint | undefined): void;
  function remove(key: string): void;
  export { remove as delete };
  export function increment(key: string, by: bigint): void;
}

declare module "ondue:executor/follow-ups@1.1.0" {
  export function schedule(task: {
    executor: string;
    param: string;
    due: { tag: "in-ms" | "at-ms"; val: bigint };
    id: string | undefined;
    group: string | undefined;
    expiresMs: bigint | undefined;
  }): void;
  export function cancel(id: string): void;
}

declare module "ondue:executor/streams@1.1.0" {
  export function publish(name: string, fields: [string, string][]): void;
}

declare module "ondue:executor/sql@1.1.0" {
  export type Dialect = "postgres" | "mysql";
  export type Database = { name: string; dialect: Dialect; readOnly: boolean };
  export type Value =
    | { tag: "null" }
    | { tag: "boolean"; val: boolean }
    | { tag: "integer"; val: bigint }
    | { tag: "float"; val: number }
    | { tag: "bytes"; val: Uint8Array }
    | { tag: "decimal" | "text" | "json" | "uuid" | "date" | "time" | "datetime" | "instant"; val: string };
  export type Rows = { columns: string[]; rows: Value[][]; count: bigint; lastInsertId: bigint | undefined };

  export function databases(): Database[];
  /** Its refusal's `payload` is the WIT's `error` record. */
  export function execute(database: string, statement: string, parameters: Value[]): Rows;
}
