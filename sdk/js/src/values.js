// JavaScript's values in the forms that the WIT takes. The bindings coerce or wrap a wrong one, so these throw first.

/**
 * Rounds up, so that nothing is early. A wait that is already over counts as none.
 * @param {number} ms
 */
export function millis(ms) {
  if (!Number.isFinite(ms)) throw new TypeError(`a time must be a finite number of milliseconds, not ${ms}`);
  return BigInt(Math.min(Math.max(Math.ceil(ms), 0), Number.MAX_SAFE_INTEGER));
}

/**
 * @param {unknown} value
 * @param {string} what
 */
export function text(value, what) {
  if (typeof value !== "string") throw new TypeError(`${what} must be a string, not ${typeof value}`);
  return value;
}

/** @param {number | bigint} value */
export function int64(value) {
  const fits = typeof value === "bigint" ? BigInt.asIntN(64, value) === value : Number.isSafeInteger(value);
  if (!fits) throw new RangeError(`${value} is not an exact 64-bit integer`);
  return BigInt(value);
}
