// The test double's databases, which record statements and give canned answers.

import { Retry, SqlError } from "../errors.js";
import { asJson, decode, encode } from "./values.js";

/** @import { Dialect, Rows } from "ondue:executor/sql@1.1.0" */
/** @import { Answer, Daemon } from "../../types/testing.js" */

const SAVEPOINT_COMMAND = /^\s*(savepoint|release|rollback\s+to)\b/i;
const ABORTED = "an earlier error aborted the transaction. To go on after one, put its statement in a savepoint";

/** One attempt's databases. */
export class FakeDatabases {
  #daemon;
  /**
   * The PostgreSQL databases whose transaction an error has aborted, with that error.
   * @type {Map<string, SqlError>}
   */
  #aborted = new Map();

  /** @param {Daemon} daemon */
  constructor(daemon) {
    this.#daemon = daemon;
  }

  databases() {
    return Object.entries(this.#daemon.databases).map(([name, dialect]) => ({ name, dialect, readOnly: false }));
  }

  /** @type {import("../host.js").Host["sql"]["execute"]} */
  execute(database, text, parameters) {
    this.#daemon.statements.push({ database, text, parameters: parameters.map(decode) });
    const dialect = /** @type {Dialect} */ (this.#daemon.databases[database]);
    const command = SAVEPOINT_COMMAND.exec(text)?.[1]?.toLowerCase();
    if (command?.startsWith("rollback")) this.#aborted.delete(database);
    if (this.#aborted.has(database)) throw new SqlError(ABORTED, { sqlstate: "25P02" });
    const answer = command ? [] : this.#daemon.answers.shift();
    if (answer === undefined) throw new Error(`the test has no answer left for: ${text}`);
    if (answer instanceof SqlError && dialect === "postgres") this.#aborted.set(database, answer);
    if (answer instanceof Error) throw answer;
    return rowsOf(answer, dialect);
  }

  commit() {
    for (const cause of this.#aborted.values()) throw new Retry(ABORTED, { cause });
  }
}

/**
 * @param {Exclude<Answer, Error>} answer
 * @param {Dialect} dialect
 * @returns {Rows}
 */
function rowsOf(answer, dialect) {
  const { rows = [], count = rows.length, lastInsertId } = Array.isArray(answer) ? { rows: answer } : answer;
  const columns = Object.keys(rows[0] ?? {});
  /** @type {(row: object, column: string) => Rows["rows"][0][0]} */
  const cell = (row, column) => {
    const value = Reflect.get(row, column);
    // Only a JSON column gives an array.
    return encode(Array.isArray(value) ? asJson(value) : value, dialect, `the answer's ${column}`);
  };
  return {
    columns,
    rows: rows.map((row) => columns.map((column) => cell(row, column))),
    count: BigInt(count),
    lastInsertId: lastInsertId === undefined ? undefined : BigInt(lastInsertId),
  };
}
