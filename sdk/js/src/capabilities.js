// Config, state, follow-ups and streams, as calls on the running attempt's host.

import { Refused } from "./errors.js";
import { current } from "./host.js";
import { json } from "./json.js";
import { int64, millis, text } from "./values.js";

/**
 * @template T
 * @param {(host: import("./host.js").Host) => T} call
 */
function ask(call) {
  try {
    return call(current());
  } catch (error) {
    // The bindings live in another realm, so their errors are not instances of this one's Error.
    const refusal = Object(error).payload;
    throw typeof refusal === "string" ? new Refused(refusal) : error;
  }
}

/** @type {typeof import("../types/index.js").config} */
export const config = {
  get: (name) => current().config.get(text(name, "a name")),
  require(name) {
    const value = config.get(name);
    if (value === undefined) throw new Refused(`${name} is not set: add it under [config] in the manifest`);
    return value;
  },
  secret: (name) => current().config.secret(text(name, "a name")),
  hasSecret: (name) => current().config.hasSecret(text(name, "a name")),
};

/** @type {typeof import("../types/index.js").state} */
export const state = {
  get: (key) => ask((host) => host.state.get(text(key, "a key"))),
  set(key, value, { ttlMs } = {}) {
    const ttl = ttlMs === undefined ? undefined : millis(ttlMs);
    ask((host) => host.state.set(text(key, "a key"), text(value, "a value"), ttl));
  },
  delete: (key) => ask((host) => host.state.delete(text(key, "a key"))),
  increment: (key, by = 1) => ask((host) => host.state.increment(text(key, "a key"), int64(by))),
};

/** @type {typeof import("../types/index.js").followUps} */
export const followUps = {
  schedule(executor, param, { afterMs, at, id, group, expiresMs } = {}) {
    if (at !== undefined && afterMs !== undefined) throw new TypeError("give `afterMs` or `at`, not both");
    ask((host) =>
      host.followUps.schedule({
        executor: text(executor, "an executor"),
        param: json.stringify(param),
        due: at ? { tag: "at-ms", val: millis(at.getTime()) } : { tag: "in-ms", val: millis(afterMs ?? 0) },
        id: id === undefined ? undefined : text(id, "an id"),
        group: group === undefined ? undefined : text(group, "a group"),
        expiresMs: expiresMs === undefined ? undefined : millis(expiresMs),
      }),
    );
  },
  cancel: (id) => ask((host) => host.followUps.cancel(text(id, "an id"))),
};

/** @type {typeof import("../types/index.js").streams} */
export const streams = {
  publish(name, fields) {
    /** @type {[string, string][]} */
    const pairs = Object.entries(fields).map(([field, value]) => [field, text(value, `the field ${field}`)]);
    ask((host) => host.streams.publish(text(name, "a stream's name"), pairs));
  },
};
