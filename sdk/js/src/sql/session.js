// One attempt's SQL: its databases, its open savepoints, and the check that nothing was left unfinished.

import { SqlError } from "../errors.js";
import { current, running } from "../host.js";
import { encode } from "./values.js";

/** @import { Database, Rows } from "ondue:executor/sql@1.1.0" */

/**
 * Where a statement runs: in the named database or the only one, and inside this savepoint or outside all.
 * @typedef {{ database?: string | undefined, savepoint?: Savepoint | undefined }} Scope
 */

/** @typedef {{ name: string, database: string, parent: Savepoint | undefined }} Savepoint */

// Taken now, since a test may mock the global one.
const { setTimeout } = globalThis;
const UNKNOWN_DATABASE = "3D000";

/**
 * Statements need no timer, so code that only runs SQL goes as far as it can before this resolves.
 * @returns {Promise<void>}
 */
function nextTurn() {
  return new Promise((resolve) => setTimeout(resolve, 0));
}

/** The running attempt's session, which its first use makes. */
export function session() {
  const host = current();
  return (running.sql ??= new Session(host.sql));
}

export class Session {
  /**
   * Statements that were written, and neither awaited nor placed in another.
   * @type {Set<{ forgotten(): Error }>}
   */
  unused = new Set();
  #host;
  #databases;
  /**
   * Each database's innermost open savepoint.
   * @type {Map<string, Savepoint | undefined>}
   */
  #innermost = new Map();
  #returned = false;
  /**
   * Why the attempt must not be done, even if the handler has caught this.
   * @type {unknown}
   */
  #fault;
  /**
   * The first error that has yet to reach the code that awaits it, and the wait before it does.
   * @type {{ error: unknown, wait: Promise<void> } | undefined}
   */
  #undelivered;

  /** @param {import("../host.js").Host["sql"]} host */
  constructor(host) {
    this.#host = host;
    this.#databases = host.databases();
  }

  /**
   * @param {Scope} scope
   * @returns {Database}
   */
  database({ database: name }) {
    const all = this.#databases;
    const found = name === undefined && all.length === 1 ? all[0] : all.find((known) => known.name === name);
    if (found) return found;
    const names = all.map((known) => known.name).join(", ");
    const missing = `the manifest has no [databases.${name ?? "NAME"}]${names && `, only ${names}`}`;
    const several = `the manifest has several databases (${names}): name one, as in sql.database(name)`;
    throw new SqlError(name === undefined && names ? several : missing, { sqlstate: UNKNOWN_DATABASE });
  }

  /**
   * @param {Scope} scope
   * @param {string} statement
   * @param {readonly unknown[]} values
   * @returns {Rows}
   */
  execute(scope, statement, values = []) {
    if (this.#returned || running.sql !== this) {
      throw (this.#fault ??= new Error(`the handler returned without awaiting the code that runs: ${statement}`));
    }
    const { name, dialect } = this.database(scope);
    this.#expectInnermost(name, scope.savepoint);
    const parameters = Array.from(values, (value, at) => encode(value, dialect, `parameter ${at + 1}`));
    try {
      return this.#host.execute(name, statement, parameters);
    } catch (error) {
      const refusal = Object(error).payload;
      if (refusal === undefined) throw error;
      const meantJson = refusal.sqlstate === "22P02" && refusal.message.includes("json") && values.some(Array.isArray);
      const hint = meantJson ? ". An array is sent as a PostgreSQL array: for JSON, wrap it in sql.json" : "";
      throw new SqlError(refusal.message + hint, refusal);
    }
  }

  /**
   * All statements share one connection, so a savepoint's rollback would also undo one that only ran beside it.
   * @param {string} database
   * @param {Savepoint | undefined} savepoint
   */
  #expectInnermost(database, savepoint) {
    let open = this.#innermost.get(database);
    if (open === savepoint) return;
    while (open && open !== savepoint) open = open.parent;
    if (open !== savepoint) throw new Error("this statement's savepoint has ended");
    throw new Error(
      "a savepoint is open, and this statement is not part of it. Inside a savepoint or a Kysely transaction, use " +
        "the `sql` or `trx` that its callback is given, and await it before you start other statements",
    );
  }

  /**
   * Opens a savepoint, and gives the scope of the statements inside it.
   * @param {Scope} scope
   * @returns {Scope}
   */
  begin(scope) {
    const [database, parent] = [this.database(scope).name, scope.savepoint];
    // Named for its depth, so that the daemon prepares few distinct statements.
    let depth = 1;
    for (let outer = parent; outer; outer = outer.parent) depth++;
    const savepoint = { name: `sdk_savepoint_${depth}`, database, parent };
    this.execute(scope, `SAVEPOINT ${savepoint.name}`);
    this.#innermost.set(database, savepoint);
    return { database, savepoint };
  }

  /**
   * Keeps what a savepoint did. If that fails, it stays open for `rollBack`.
   * @param {Scope} scope
   */
  release(scope) {
    const { name, database, parent } = /** @type {Savepoint} */ (scope.savepoint);
    this.execute(scope, `RELEASE SAVEPOINT ${name}`);
    this.#innermost.set(database, parent);
  }

  /**
   * Undoes what a savepoint did. It never throws, so as not to hide the error that led to it.
   * @param {Scope} scope
   */
  rollBack(scope) {
    const { name, database, parent } = /** @type {Savepoint} */ (scope.savepoint);
    try {
      this.execute(scope, `ROLLBACK TO SAVEPOINT ${name}`);
      this.release(scope);
    } catch (error) {
      this.#fault ??= error;
      this.#innermost.set(database, parent);
    }
  }

  /**
   * Rejects with a statement's error, a turn late. The engine does not report a rejection that nothing awaits, but a
   * handler that returns within that turn cannot have been waiting for it.
   * @param {unknown} error
   * @returns {Promise<never>}
   */
  async deliver(error) {
    this.#undelivered ??= { error, wait: nextTurn().then(() => (this.#undelivered = undefined)) };
    await this.#undelivered.wait;
    throw error;
  }

  /** Rejects if the handler has returned with SQL still to run, since only a part of its work would commit. */
  async finish() {
    this.#returned = true;
    if (this.#undelivered) {
      throw new Error("the handler returned without awaiting a statement that failed", {
        cause: this.#undelivered.error,
      });
    }
    await nextTurn();
    if (this.#fault) throw this.#fault;
    for (const statement of this.unused) throw statement.forgotten();
    for (const savepoint of this.#innermost.values()) {
      if (savepoint) throw new Error("the handler returned while a savepoint or a Kysely transaction was open");
    }
  }
}
