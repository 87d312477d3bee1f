// The public interface of the Kysely dialect. The project itself must depend on the kysely package.

import type { DatabaseIntrospector, Dialect, DialectAdapter, Driver, Kysely, QueryCompiler } from "kysely";

/** For `new Kysely<DB>({ dialect: new OndueDialect() })`, on PostgreSQL or MySQL as the manifest has it. */
export class OndueDialect implements Dialect {
  /** The name is needed if the manifest has several databases. */
  constructor(database?: string);
  createDriver(): Driver;
  createQueryCompiler(): QueryCompiler;
  createAdapter(): DialectAdapter;
  createIntrospector(db: Kysely<unknown>): DatabaseIntrospector;
}
