// JSON that never rounds a long integer. It does without JSON.rawJSON and a reviver's source text, which Node 20 lacks.

const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
// 2 ** 53 has 16 digits.
const LONG = 16;
const { MAX_SAFE_INTEGER } = Number;
// From here up a number is written with an exponent, and cannot pass for an id.
const EXPONENTIAL = 1e21;

/** @param {string} text */
function parse(text) {
  const rounded = JSON.parse(text);
  if (!mayBeRounded(rounded)) return rounded;
  const quoted = text.replace(STRING_OR_NUMBER, (token) =>
    token.length >= LONG && /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${token}"` : token,
  );
  return quoted === text ? rounded : restore(rounded, JSON.parse(quoted));
}

/**
 * Looks at the values and not the text, because the engine interprets a regular expression character by character.
 * @param {unknown} parsed
 */
function mayBeRounded(parsed) {
  const lists = [typeof parsed === "object" && parsed !== null ? Object.values(parsed) : [parsed]];
  for (let list = lists.pop(); list; list = lists.pop()) {
    // An iterator would cost more than the loop's body.
    for (let at = 0; at < list.length; at++) {
      const value = list[at];
      if (typeof value === "number") {
        if (value > MAX_SAFE_INTEGER || value < -MAX_SAFE_INTEGER) return true;
      } else if (typeof value === "object" && value !== null) lists.push(Object.values(value));
    }
  }
  return false;
}

/**
 * The two readings differ exactly where a long integer stood.
 * @param {unknown} rounded
 * @param {unknown} quoted
 * @returns {unknown}
 */
function restore(rounded, quoted) {
  if (typeof rounded === "number" && typeof quoted === "string") return BigInt(quoted);
  if (typeof rounded === "object" && rounded !== null) {
    for (const [key, value] of Object.entries(rounded)) {
      Reflect.set(rounded, key, restore(value, Reflect.get(Object(quoted), key)));
    }
  }
  return rounded;
}

/**
 * Whether a number would pass for an id, and is too large to be an exact one.
 * @param {number} number
 */
export function looksRounded(number) {
  return Math.abs(number) > MAX_SAFE_INTEGER && Math.abs(number) < EXPONENTIAL;
}

/** @param {unknown} value */
function stringify(value) {
  let bigints = false;
  const plain = JSON.stringify(value, (_, item) => {
    if (typeof item === "number" && looksRounded(item)) {
      throw new RangeError(`the number ${item} may have been rounded: use a bigint or a string`);
    }
    bigints ||= typeof item === "bigint";
    return typeof item === "bigint" ? null : item;
  });
  if (!bigints) return plain ?? "null";
  let mark = "bigint0:";
  for (let count = 1; plain.includes(mark); count++) mark = `bigint${count}:`;
  const marked = JSON.stringify(value, (_, item) => (typeof item === "bigint" ? mark + item : item));
  return marked.replace(new RegExp(`"${mark}(-?\\d+)"`, "g"), "$1");
}

/** @type {typeof import("../types/index.js").json} */
export const json = { parse, stringify };
