// Calls to the daemon, and the shapes of its answers. Paths are relative, so a proxy may put them under a prefix.

/**
 * @typedef {"incoming" | "scheduled" | "running" | "done" | "dead" | "cancelled"} State
 * @typedef {Record<State, number>} Counts
 * @typedef {Counts & {paused: boolean, waiting: string?, next_due_ms: number?}} ExecutorStats
 * @typedef {Counts & {now_ms: number, executors: Record<string, ExecutorStats>, intake_paused: boolean,
 *   implausible_scores: number, daemons: number, outbox?: {lag_ms: number, waiting: string?}}} Stats
 * @typedef {{executor: string, digest: string?, error: string?, concurrency: number?, rate: string?,
 *   grants: string[]}} Plugin
 * @typedef {{id: string, version: string, started_ms: number, plugins: Plugin[]}} Daemon
 * @typedef {{at_ms: number, attempt: number, digest: string, error: string, logs: string[]}} Failure
 * @typedef {{id: string, executor: string, state: State, param: unknown, result: unknown, error: string?,
 *   attempts: number, lost_leases: number, due_ms: number, started_ms: number?, finished_ms: number?, group: string?,
 *   digest: string?, waiting: string?, failures: Failure[], details_dropped: boolean, member?: string,
 *   member_base64?: string}} Task
 */

/** @type {State[]} */
export const STATES = ["incoming", "scheduled", "running", "done", "dead", "cancelled"];

export const session = { queue: "", token: sessionStorage.getItem("token") ?? "" };

export class Unauthorized extends Error {}

/**
 * @param {string} method
 * @param {string} path
 * @param {Record<string, string>} [query] Empty values are left out.
 * @param {string} [body]
 * @returns {Promise<any>}
 */
export async function call(method, path, query = {}, body = undefined) {
  const search = new URLSearchParams(Object.entries({ queue: session.queue, ...query }).filter(([, value]) => value));
  const headers = { authorization: `Bearer ${session.token}`, "content-type": "application/json" };
  const response = await fetch(`v1/${path}?${search}`, { method, headers, body, signal: AbortSignal.timeout(120_000) });
  const answer = JSON.parse((await response.text()) || "null", keepDigits);
  if (response.ok) return answer;
  throw response.status === 401 ? new Unauthorized("The token was refused.") : new Error(answer.detail);
}

/**
 * Keeps a 19-digit id from being shown rounded, in browsers that can.
 * @param {string} _key
 * @param {unknown} value
 * @param {{source?: string}} [context]
 */
function keepDigits(_key, value, context) {
  const { rawJSON } = /** @type {{rawJSON?: (text: string) => unknown}} */ (JSON);
  const isLarge = typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return isLarge && rawJSON && context?.source ? rawJSON(context.source) : value;
}
