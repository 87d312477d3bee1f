// The public interface of SQL.

declare const kind: unique symbol;

/** A piece of a statement. In a template it is written in place, and its own values are bound. */
export interface Fragment {
  readonly [kind]: "fragment";
}

/** A value that is bound as the SQL type that was chosen for it. */
export interface Typed {
  readonly [kind]: "typed";
}

/**
 * What a template takes. Of objects, those are a `Date`, bytes, an array (on PostgreSQL), a plain object (as JSON), a
 * {@link Typed} and a {@link Fragment}.
 */
export type Parameter = null | boolean | number | bigint | string | object;

export interface Rows<Row> extends Array<Row> {
  /** How many rows the statement matched, inserted or returned. */
  readonly count: number;
  readonly columns: string[];
  /** On MySQL, the first `AUTO_INCREMENT` value that the statement made. */
  readonly lastInsertId: number | bigint | undefined;
}

/** It runs when it is awaited. If it is neither awaited nor part of one that runs, the attempt is a failure. */
export interface Statement<Row> extends Promise<Rows<Row>>, Fragment {
  /** Makes each row an array, in the order of `columns`. */
  arrays<Values extends unknown[] = unknown[]>(): Statement<Values>;
}

export interface Sql {
  /** One statement, with each value bound as a parameter. Nothing checks the rows against `Row`. */
  <Row = Record<string, unknown>>(strings: TemplateStringsArray, ...values: Parameter[]): Statement<Row>;
  /** A statement from a string, with `$1` or `?` for its parameters. The string must not come from a task. */
  unsafe<Row = Record<string, unknown>>(statement: string, parameters?: readonly Parameter[]): Statement<Row>;
  /** The tag for one of the manifest's databases. */
  database(name: string): Sql;
  /** Undoes what `work` did if it throws, and throws that again. Its statements must use the tag that it is given. */
  savepoint<Result>(work: (sql: Sql) => Result): Promise<Awaited<Result>>;

  /** A piece that never runs by itself, and may go unused. */
  fragment(strings: TemplateStringsArray, ...values: Parameter[]): Fragment;
  /** `(a, b, c)`, for `IN` or a row of `VALUES`. After `IN` or `NOT IN` it may be empty. */
  list(items: Iterable<Parameter> & object): Fragment;
  /** Values or fragments, with commas or the separator between them. */
  join(items: Iterable<Parameter> & object, separator?: Fragment): Fragment;
  /** A quoted name. Several are joined with dots. */
  identifier(name: string, ...more: string[]): Fragment;

  /** Any value as JSON, written by `json.stringify`. */
  json(value: unknown): Typed;
  /** Such as `"-12.50"`. MySQL does arithmetic on a plain string in floating point. */
  decimal(digits: string): Typed;
  /** Reads RFC 3339 into a `Date` that keeps its microseconds, as one from a row does. */
  instant(moment: string): Date;
}

/** The manifest's only database. An attempt's statements are one transaction, which commits if the attempt is done. */
export const sql: Sql;

/** The database, or the daemon, refused a statement. */
export class SqlError extends Error {
  constructor(
    message: string,
    details: { sqlstate: string; number?: number | undefined; constraint?: string | undefined; cause?: unknown },
  );
  /** Five characters, such as `23505`. */
  readonly sqlstate: string;
  /** MySQL's own number for the error. */
  readonly number: number | undefined;
  /** On PostgreSQL, the constraint that was violated. */
  readonly constraint: string | undefined;
}
