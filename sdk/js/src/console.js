// The console's lines as log lines with levels. The engine's own console sends them all to standard error.

import { running } from "./host.js";
import { stackOf } from "./stack.js";

const LEVELS = /** @type {const} */ ([
  ["trace", "trace"],
  ["debug", "debug"],
  ["log", "info"],
  ["info", "info"],
  ["warn", "warn"],
  ["error", "error"],
]);
// Also what ends a cycle.
const DEEPEST = 4;

/** Returns the function that undoes it. */
export function captureConsole() {
  const before = Object.fromEntries(LEVELS.map(([method]) => [method, console[method]]));
  for (const [method, level] of LEVELS) {
    console[method] = (...values) =>
      running.host ? running.host.log.write(level, format(values)) : before[method]?.apply(console, values);
  }
  return () => void Object.assign(console, before);
}

/** @param {unknown[]} values */
function format([...values]) {
  const first = values.shift();
  if (typeof first !== "string" || values.length === 0) return [first, ...values].map((value) => show(value)).join(" ");
  const filled = first.replace(/%[sdifoOj%]/g, (slot) => {
    if (slot === "%%") return "%";
    return values.length > 0 ? show(values.shift()) : slot;
  });
  return [filled, ...values.map((value) => show(value))].join(" ");
}

/**
 * Any value as text; an error with its message first, then its stack and causes. It never throws.
 * @param {unknown} value
 * @returns {string}
 */
export function show(value, depth = 0) {
  if (typeof value === "string") return depth === 0 ? value : JSON.stringify(value);
  if (typeof value === "function") return `[function ${value.name}]`;
  if (typeof value !== "object" || value === null) return String(value);
  if (depth > DEEPEST) return "...";
  try {
    return showObject(value, (inner) => show(inner, depth + 1));
  } catch {
    return "[an object that cannot be read]";
  }
}

/**
 * @param {object} value
 * @param {(inner: unknown) => string} inner
 */
function showObject(value, inner) {
  if (value instanceof Error) {
    const cause = value.cause === undefined ? [] : [`caused by ${inner(value.cause)}`];
    return [`${value.name}: ${value.message}`, ...stackOf(value), ...cause].join("\n");
  }
  if (value instanceof Date) return String(value.toJSON());
  if (value instanceof URL || value instanceof RegExp) return String(value);
  if (Array.isArray(value) || value instanceof Set || value instanceof Map || value instanceof Headers) {
    return `[${Array.from(/** @type {Iterable<unknown>} */ (value), (item) => inner(item)).join(", ")}]`;
  }
  const fields = Object.entries(value).map(([key, item]) => `${key}: ${inner(item)}`);
  return fields.length > 0 ? `{ ${fields.join(", ")} }` : "{}";
}
