// JavaScript's values as the WIT's SQL values, and back.

import { json, looksRounded } from "../json.js";
import { text } from "../values.js";

/** @import { Dialect, Value } from "ondue:executor/sql@1.1.0" */

const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)$/;
const RFC_3339 = /^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:\.(\d{1,6}))?(Z|[+-]\d\d:\d\d)$/;
// PostgreSQL skips a form feed in an array, but not in JSON. A plain `{}` would go into a JSON column as an object.
const EMPTY_ARRAY = "{\f}";

/** A parameter whose SQL type the author has chosen. */
export class Typed {
  /** @param {Value} value */
  constructor(value) {
    this.value = value;
  }
}

/** A `Date` that also has microseconds, so that it still finds the row that it was read from. */
class PreciseDate extends Date {
  #digits;
  #ms;

  /**
   * @param {number} ms
   * @param {string} digits The fourth to sixth of the fraction.
   */
  constructor(ms, digits = "") {
    super(ms);
    this.#ms = ms;
    this.#digits = digits;
  }

  /** `toJSON` calls this too. Once a setter has moved the date, it has only milliseconds. */
  toISOString() {
    const plain = super.toISOString();
    return this.getTime() === this.#ms ? `${plain.slice(0, -1)}${this.#digits}Z` : plain;
  }
}

/** @param {string} moment */
export function instant(moment) {
  const [, day, time, fraction = "", zone] = RFC_3339.exec(text(moment, "an instant")) ?? [];
  // `Date` would read 30 February as a day in March.
  if (zone === undefined || !new Date(`${day}T${time}Z`).toJSON()?.startsWith(`${day}T${time}`))
    throw notAnInstant(moment);
  const digits = fraction.padEnd(6, "0");
  const ms = Date.parse(`${day}T${time}.${digits.slice(0, 3)}${zone}`);
  if (Number.isNaN(ms)) throw notAnInstant(moment);
  return digits.endsWith("000") ? new Date(ms) : new PreciseDate(ms, digits.slice(3));
}

/** @param {string} moment */
function notAnInstant(moment) {
  return new RangeError(`"${moment}" is not an instant such as 2027-03-01T09:00:00.123456Z`);
}

/** @param {string} digits */
export function decimal(digits) {
  if (!DECIMAL.test(text(digits, "a decimal"))) throw new RangeError(`"${digits}" is not a decimal such as -12.50`);
  return new Typed({ tag: "decimal", val: digits });
}

/** @param {unknown} value */
export function asJson(value) {
  if (value === undefined) throw new TypeError("sql.json was given undefined");
  return new Typed({ tag: "json", val: json.stringify(value) });
}

/**
 * @param {unknown} value
 * @param {Dialect} dialect
 * @param {string} what Names the value in an error.
 * @returns {Value}
 */
export function encode(value, dialect, what) {
  switch (typeof value) {
    case "string":
      // The bindings would replace the half with U+FFFD.
      if (!Object(value).isWellFormed()) throw new TypeError(`${what} has half of a surrogate pair, which is not text`);
      return { tag: "text", val: value };
    case "boolean":
      return { tag: "boolean", val: value };
    case "bigint":
      return BigInt.asIntN(64, value) === value ? { tag: "integer", val: value } : { tag: "decimal", val: `${value}` };
    case "number":
      if (looksRounded(value))
        throw new RangeError(`${what}, ${value}, may have been rounded: use a bigint or a string`);
      if (Number.isSafeInteger(value)) return { tag: "integer", val: BigInt(value) };
      // As its literal would be. A float would make `balance + 0.01` a sum of floats.
      return Number.isFinite(value) ? { tag: "decimal", val: `${value}` } : { tag: "float", val: value };
    case "object":
      return value === null ? { tag: "null" } : encodeObject(value, dialect, what);
    case "undefined":
      throw new TypeError(`${what} is undefined. For NULL, pass null`);
    default:
      throw new TypeError(`${what} is a ${typeof value}, which is not an SQL value`);
  }
}

/**
 * @param {object} value
 * @param {Dialect} dialect
 * @param {string} what
 * @returns {Value}
 */
function encodeObject(value, dialect, what) {
  if (value instanceof Typed) return value.value;
  if (value instanceof Uint8Array) return { tag: "bytes", val: value };
  if (value instanceof ArrayBuffer) return { tag: "bytes", val: new Uint8Array(value) };
  if (value instanceof Date) {
    if (Number.isNaN(value.getTime())) throw new RangeError(`${what} is an invalid Date`);
    return { tag: "instant", val: value.toISOString() };
  }
  if (Array.isArray(value)) {
    if (dialect === "postgres") return { tag: "text", val: arrayLiteral(value, `an element of ${what}`) };
    throw new TypeError(`${what} is an array, and MySQL has none. Use sql.list after IN, or sql.json`);
  }
  const prototype = Object.getPrototypeOf(value);
  if (prototype === null || prototype === Object.prototype) return asJson(value).value;
  const remedy = "then" in value ? "Await it first" : "Convert it, or wrap it in sql.json";
  throw new TypeError(`${what} is a ${value.constructor?.name}, which is not an SQL value. ${remedy}`);
}

/**
 * @param {unknown[]} items
 * @param {string} what
 * @returns {string}
 */
function arrayLiteral(items, what) {
  if (items.length === 0) return EMPTY_ARRAY;
  const elements = Array.from(items, (item) => {
    if (Array.isArray(item)) return arrayLiteral(item, what);
    const value = encode(item, "postgres", what);
    if (value.tag === "null") return "NULL";
    if (value.tag === "integer") return `${value.val}`;
    const printed = value.tag === "bytes" ? `\\x${hex(value.val)}` : `${value.val}`;
    return `"${printed.replaceAll("\\", "\\\\").replaceAll('"', '\\"')}"`;
  });
  return `{${elements.join(",")}}`;
}

/** @param {Uint8Array} bytes */
function hex(bytes) {
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/**
 * A `number` if that is exact, as in a `param`.
 * @param {bigint} value
 */
export function narrow(value) {
  const number = Number(value);
  return Number.isSafeInteger(number) ? number : value;
}

/**
 * @param {Value} value
 * @returns {unknown}
 */
export function decode(value) {
  switch (value.tag) {
    case "null":
      return null;
    case "integer":
      return narrow(value.val);
    case "json":
      return json.parse(value.val);
    case "instant":
      return instant(value.val);
    case "bytes":
      // The bindings live in another realm, so theirs is not an instance of this one's Uint8Array.
      return new Uint8Array(value.val);
    default:
      return value.val;
  }
}

/**
 * @param {import("ondue:executor/sql@1.1.0").Rows} result
 * @returns {Record<string, unknown>[]}
 */
export function objectsOf({ columns, rows }) {
  if (new Set(columns).size < columns.length) {
    const repeated = columns.find((name, at) => columns.indexOf(name) < at);
    throw new TypeError(`two columns are named "${repeated}", so one would hide the other. Rename one with AS`);
  }
  return Array.from(rows, (row) => Object.fromEntries(row.map((value, at) => [columns[at], decode(value)])));
}

/** @param {import("ondue:executor/sql@1.1.0").Rows} result */
export function arraysOf({ rows }) {
  return Array.from(rows, (row) => Array.from(row, decode));
}
