// Timers that belong to an attempt. Left to the engine, an exception in a callback traps, and a timer that outlives its
// task fires in the next one of a reused instance.

/** @type {Set<number>} */
const pending = new Set();
/** @type {(error: unknown) => void} */
let abort = () => {};

/** @param {Function} callback */
function guard(callback, /** @type {unknown[]} */ values = []) {
  try {
    const result = callback(...values);
    if (result instanceof Promise) result.catch(abort);
  } catch (error) {
    abort(error);
  }
}

export function captureTimers() {
  for (const name of ["setTimeout", "setInterval"]) {
    const start = Reflect.get(globalThis, name);
    /** @type {(callback: Function, ms?: number, ...values: unknown[]) => number} */
    const guarded = (callback, ms = 0, ...values) => {
      const timer = start(() => {
        if (name === "setTimeout") pending.delete(timer);
        guard(callback, values);
      }, ms);
      pending.add(timer);
      return timer;
    };
    Reflect.set(globalThis, name, guarded);
  }
}

/**
 * Settles as a handler's result does, unless a timer throws first.
 * @param {PromiseLike<unknown>} result
 * @returns {Promise<unknown>}
 */
export function raceTimers(result) {
  return new Promise((resolve, reject) => {
    abort = reject;
    Promise.resolve(result).then(resolve, reject);
  });
}

export function clearTimers() {
  if (pending.size === 0) return;
  pending.forEach((timer) => clearTimeout(timer));
  pending.clear();
}
