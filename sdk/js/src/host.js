// Whoever runs the attempt: the daemon, or a test's stand-in.

/**
 * @typedef {object} Host
 * @property {typeof import("ondue:executor/task@1.1.0")} task
 * @property {typeof import("ondue:executor/log@1.1.0")} log
 * @property {typeof import("ondue:executor/config@1.1.0")} config
 * @property {typeof import("ondue:executor/state@1.1.0")} state
 * @property {typeof import("ondue:executor/follow-ups@1.1.0")} followUps
 * @property {typeof import("ondue:executor/streams@1.1.0")} streams
 * @property {typeof import("ondue:executor/sql@1.1.0")} sql
 */

/** @type {{ host: Host | undefined, sql: import("./sql/session.js").Session | undefined }} */
export const running = { host: undefined, sql: undefined };

export function current() {
  if (running.host) return running.host;
  throw new Error(
    "no task is running. A module's top level runs at build time, so make this call inside the handler; " +
      "in a test, call the handler through Daemon.run of ondue-sdk/testing",
  );
}
