// A Kysely dialect over the attempt's transaction. Only a project that imports this needs the kysely package.

import {
  DialectAdapterBase,
  MysqlIntrospector,
  MysqlQueryCompiler,
  PostgresIntrospector,
  PostgresQueryCompiler,
} from "kysely";

import { text } from "../values.js";
import { Writer, identifier } from "./fragment.js";
import { session } from "./session.js";
import { objectsOf } from "./values.js";

/** @import { CompiledQuery, DatabaseConnection, Dialect, Driver, Kysely, QueryCompiler } from "kysely" */
/** @import { QueryResult, TransactionSettings } from "kysely" */
/** @import { Scope } from "./session.js" */

/**
 * It is made at a module's top level, where there is no manifest yet, so each query asks which server it is for.
 * @implements {Dialect}
 */
export class OndueDialect {
  /** @type {Scope} */
  #scope;

  /** @param {string} [database] */
  constructor(database) {
    this.#scope = { database: database === undefined ? undefined : text(database, "a database's name") };
  }

  createDriver() {
    return new SavepointDriver(this.#scope);
  }

  /** @returns {QueryCompiler} */
  createQueryCompiler() {
    return {
      // A new one each time, since one that has thrown keeps a part of that query.
      compileQuery: (...query) =>
        (this.#isPostgres() ? new PostgresQueryCompiler() : new MysqlQueryCompiler()).compileQuery(...query),
    };
  }

  createAdapter() {
    return new Adapter();
  }

  /** @param {Kysely<unknown>} db */
  createIntrospector(db) {
    return this.#isPostgres() ? new PostgresIntrospector(db) : new MysqlIntrospector(db);
  }

  #isPostgres() {
    return session().database(this.#scope).dialect === "postgres";
  }
}

class Adapter extends DialectAdapterBase {
  /** MariaDB has RETURNING too, and MySQL refuses it itself. */
  get supportsReturning() {
    return true;
  }

  async acquireMigrationLock() {
    throw new Error("Kysely's migrations cannot run in a task. Run them from your application");
  }

  async releaseMigrationLock() {}
}

/** @implements {DatabaseConnection} */
class Connection {
  session = session();

  /** @param {Scope} scope */
  constructor(scope) {
    this.scope = scope;
  }

  /**
   * @template Row
   * @param {CompiledQuery} query
   * @returns {Promise<QueryResult<Row>>}
   */
  async executeQuery({ sql, parameters, query }) {
    try {
      const result = this.session.execute(this.scope, sql, parameters);
      return {
        rows: /** @type {Row[]} */ (objectsOf(result)),
        numAffectedRows: query.kind === "SelectQueryNode" ? undefined : result.count,
        insertId: result.lastInsertId,
      };
    } catch (error) {
      return this.session.deliver(error);
    }
  }

  /**
   * The daemon has no cursors, so a stream is one chunk.
   * @template Row
   * @param {CompiledQuery} query
   * @returns {AsyncIterableIterator<QueryResult<Row>>}
   */
  async *streamQuery(query) {
    yield await this.executeQuery(query);
  }

  /**
   * @param {string} command
   * @param {string} savepoint
   */
  command(command, savepoint) {
    const writer = new Writer(this.session.database(this.scope).dialect);
    writer.add(identifier(savepoint));
    this.session.execute(this.scope, `${command} ${writer.text}`);
  }
}

/**
 * Kysely's transactions are savepoints in the attempt's.
 * @implements {Driver}
 */
class SavepointDriver {
  #scope;

  /** @param {Scope} scope */
  constructor(scope) {
    this.#scope = scope;
  }

  /** Kysely calls this or `acquireConnection` at once, so the attempt knows of a query that is not awaited. */
  async init() {
    session();
  }

  async acquireConnection() {
    return new Connection(this.#scope);
  }

  /**
   * @param {Connection} connection
   * @param {TransactionSettings} settings
   */
  async beginTransaction(connection, { isolationLevel, accessMode }) {
    if (isolationLevel || accessMode === "read only") {
      throw new Error(`a Kysely transaction is a savepoint here, so it cannot be ${isolationLevel ?? accessMode}`);
    }
    connection.scope = connection.session.begin(this.#scope);
  }

  /** @param {Connection} connection */
  async commitTransaction(connection) {
    connection.session.release(connection.scope);
    connection.scope = this.#scope;
  }

  /** @param {Connection} connection */
  async rollbackTransaction(connection) {
    connection.session.rollBack(connection.scope);
    connection.scope = this.#scope;
  }

  /**
   * @param {Connection} connection
   * @param {string} name
   */
  async savepoint(connection, name) {
    connection.command("SAVEPOINT", name);
  }

  /**
   * @param {Connection} connection
   * @param {string} name
   */
  async rollbackToSavepoint(connection, name) {
    connection.command("ROLLBACK TO SAVEPOINT", name);
  }

  /**
   * @param {Connection} connection
   * @param {string} name
   */
  async releaseSavepoint(connection, name) {
    connection.command("RELEASE SAVEPOINT", name);
  }

  async releaseConnection() {}

  async destroy() {}
}
