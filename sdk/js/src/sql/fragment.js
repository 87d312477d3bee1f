// Pieces of a statement, and their text and parameters in a dialect.

import { text } from "../values.js";

/** @import { Dialect } from "ondue:executor/sql@1.1.0" */

const AFTER_IN = /\b(not\s+)?in\s*$/i;
const AFTER_IN_OR_ITS_BRACKET = /\bin\s*\(?\s*$/i;

export class Writer {
  text = "";
  /** @type {unknown[]} */
  parameters = [];

  /** @param {Dialect} dialect */
  constructor(dialect) {
    this.dialect = dialect;
  }

  /**
   * Writes a fragment in place, and binds anything else.
   * @param {unknown} value
   */
  add(value) {
    if (value instanceof Fragment) return value.write(this);
    // The server would compare a text column with the whole array's text, and match nothing.
    if (Array.isArray(value) && AFTER_IN_OR_ITS_BRACKET.test(this.text)) {
      throw new TypeError("IN does not take an array. Write IN ${sql.list(values)}");
    }
    this.parameters.push(value);
    this.text += this.dialect === "postgres" ? `$${this.parameters.length}` : "?";
  }
}

export class Fragment {
  /** @param {(writer: Writer) => void} write */
  constructor(write) {
    this.write = write;
  }
}

/**
 * @param {TemplateStringsArray} strings
 * @param {unknown[]} values
 * @returns {Fragment["write"]}
 */
export function template(strings, values) {
  if (!Array.isArray(strings) || !Array.isArray(strings.raw)) {
    throw new TypeError(
      "sql is a template tag: write sql`... ${value}` with no brackets, so that values are bound. " +
        "For a name use sql.identifier, for a list sql.list, and for text that you trust sql.unsafe",
    );
  }
  if (strings.includes(undefined)) throw new SyntaxError(`write each backslash twice in: ${strings.raw.join("?")}`);
  return (writer) => {
    for (let at = 0; at < strings.length; at++) {
      if (at > 0) writer.add(values[at - 1]);
      writer.text += strings[at];
    }
  };
}

/**
 * @param {string} statement
 * @param {readonly unknown[]} parameters
 * @returns {Fragment["write"]}
 */
export function verbatim(statement, parameters) {
  text(statement, "a statement");
  if (!Array.isArray(parameters)) throw new TypeError("sql.unsafe takes its parameters as an array");
  return (writer) => {
    if (parameters.length > 0 && writer.parameters.length > 0) {
      throw new TypeError("sql.unsafe with parameters cannot follow other parameters: its numbers would be off");
    }
    writer.text += statement;
    writer.parameters = writer.parameters.concat(parameters);
  };
}

const COMMA = new Fragment((writer) => void (writer.text += ", "));

/**
 * @param {Iterable<unknown>} items
 * @param {unknown} separator
 */
export function join(items, separator = COMMA) {
  if (!(separator instanceof Fragment))
    throw new TypeError("a separator must be a fragment, such as sql.fragment` OR `");
  const all = arrayOf(items);
  return new Fragment((writer) =>
    all.forEach((item, at) => {
      if (at > 0) writer.add(separator);
      writer.add(item);
    }),
  );
}

/** @param {Iterable<unknown>} items */
export function list(items) {
  const all = arrayOf(items);
  if (all.length === 0) return new Fragment(writeEmptyList);
  return new Fragment((writer) => {
    writer.text += "(";
    writer.add(join(all));
    writer.text += ")";
  });
}

/**
 * SQL has no `IN ()`, and the usual `IN (NULL)` makes NOT IN match nothing.
 * @param {Writer} writer
 */
function writeEmptyList(writer) {
  const found = AFTER_IN.exec(writer.text);
  if (!found) throw new RangeError("an empty sql.list can only come straight after IN or NOT IN");
  if (writer.dialect === "mysql") writer.text += "(SELECT NULL FROM DUAL WHERE FALSE)";
  // PostgreSQL would give that subquery the type text.
  else writer.text = writer.text.slice(0, found.index) + (found[1] ? "<> ALL('{}')" : "= ANY('{}')");
}

/** @param {Iterable<unknown>} items */
function arrayOf(items) {
  if (typeof items === "object" && items !== null && Symbol.iterator in items) return [...items];
  throw new TypeError(`a list must be an array or another collection, not ${items === null ? null : typeof items}`);
}

/** @param {string[]} names */
export function identifier(...names) {
  if (names.length === 0) throw new TypeError("sql.identifier needs a name");
  for (const name of names) text(name, "an identifier");
  return new Fragment((writer) => {
    const quote = writer.dialect === "postgres" ? '"' : "`";
    writer.text += names.map((name) => quote + name.replaceAll(quote, quote + quote) + quote).join(".");
  });
}
