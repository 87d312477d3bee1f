// The `sql` tag, and its statements, which run when they are awaited.

import { running } from "../host.js";
import { text } from "../values.js";
import { Fragment, Writer, identifier, join, list, template, verbatim } from "./fragment.js";
import { session } from "./session.js";
import { arraysOf, asJson, decimal, instant, narrow, objectsOf } from "./values.js";

/** @import { Rows } from "ondue:executor/sql@1.1.0" */
/** @import { Scope, Session } from "./session.js" */

class Statement extends Fragment {
  #scope;
  /** An awaited statement runs from the engine's job queue, whose stack has none of the author's lines. */
  #origin = new Error();
  /** @type {(result: Rows) => unknown[]} */
  #shape = objectsOf;
  /** @type {{ session: Session, rows: Promise<unknown[]> } | undefined} */
  #run;

  /**
   * @param {Scope} scope
   * @param {Fragment["write"]} write
   */
  constructor(scope, write) {
    super((writer) => {
      running.sql?.unused.delete(this);
      write(writer);
    });
    this.#scope = scope;
    if (running.host) session().unused.add(this);
  }

  arrays() {
    this.#shape = arraysOf;
    return this;
  }

  /** @type {Promise<unknown[]>["then"]} */
  then(resolved, rejected) {
    return this.#rows().then(resolved, rejected);
  }

  /** @type {Promise<unknown[]>["catch"]} */
  catch(rejected) {
    return this.#rows().catch(rejected);
  }

  /** @type {Promise<unknown[]>["finally"]} */
  finally(settled) {
    return this.#rows().finally(settled);
  }

  forgotten() {
    const message =
      "a statement was never awaited, so it did not run. For a piece that may go unused, use sql.fragment";
    return this.#located(new Error(message));
  }

  /** It runs once in an attempt, however often it is awaited. One in a module's variable runs again in the next. */
  #rows() {
    const now = session();
    if (this.#run?.session !== now) this.#run = { session: now, rows: this.#execute(now) };
    return this.#run.rows;
  }

  /** @param {Session} now */
  async #execute(now) {
    now.unused.delete(this);
    try {
      const writer = new Writer(now.database(this.#scope).dialect);
      writer.add(this);
      const result = now.execute(this.#scope, writer.text, writer.parameters);
      return Object.defineProperties(this.#shape(result), {
        count: { value: Number(result.count) },
        columns: { value: [...result.columns] },
        lastInsertId: { value: result.lastInsertId === undefined ? undefined : narrow(result.lastInsertId) },
      });
    } catch (error) {
      return now.deliver(error instanceof Error ? this.#located(error) : error);
    }
  }

  /** @param {Error} error */
  #located(error) {
    // Node starts a stack with the error's name and message, and the engine does not.
    error.stack = String(this.#origin.stack).replace(/^Error\n/, () => `${error}\n`);
    return error;
  }
}

/**
 * @param {Scope} scope
 * @returns {import("../../types/sql.js").Sql}
 */
function tagFor(scope) {
  /** @type {(strings: TemplateStringsArray, ...values: unknown[]) => Statement} */
  const tag = (strings, ...values) => new Statement(scope, template(strings, values));
  const members = {
    /** @type {(strings: TemplateStringsArray, ...values: unknown[]) => Fragment} */
    fragment: (strings, ...values) => new Fragment(template(strings, values)),
    /** @type {(statement: string, parameters?: unknown[]) => Statement} */
    unsafe: (statement, parameters = []) => new Statement(scope, verbatim(statement, parameters)),
    /** @param {string} name */
    database: (name) => tagFor({ database: text(name, "a database's name") }),
    /** @param {(sql: import("../../types/sql.js").Sql) => unknown} work */
    async savepoint(work) {
      const now = session();
      const inside = now.begin(scope);
      try {
        const result = await work(tagFor(inside));
        now.release(inside);
        return result;
      } catch (error) {
        now.rollBack(inside);
        throw error;
      }
    },
    decimal,
    identifier,
    instant,
    join,
    json: asJson,
    list,
  };
  // The declared types hide the classes' members, and let the author name a row's type.
  return /** @type {never} */ (Object.assign(tag, members));
}

export const sql = /* @__PURE__ */ tagFor({});
