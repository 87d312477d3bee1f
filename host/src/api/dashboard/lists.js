// The pages of crons and of daemons.

import { call } from "./api.js";
import { ask, button, el, moment, redraw, shortDigest, table } from "./ui.js";

/** @typedef {{name: string, expression: string, tz: string, missed: string, executor: string, next_ms: number?}} Cron */

export function crons() {
  const list = el("div", "");
  const row = (/** @type {Cron} */ { name, expression, tz, missed, executor, next_ms }) => {
    const remove = () => void ask(`Remove ${name}`, [], () => call("DELETE", `crons/${encodeURIComponent(name)}`).then(() => `Removed ${name}`));
    const runs = el("a", { href: `#tasks?${new URLSearchParams({ match: `cron:${name}:`, executor })}` }, name);
    return [runs, el("code", "", expression), tz, missed, executor, moment(next_ms) ?? "never", button("Remove", remove, "danger")];
  };
  /** @type {[string, string?][]} */
  const columns = [["Name"], ["Expression"], ["Zone", "wide"], ["If missed", "wide"], ["Executor", "wide"], ["Next"], [""]];
  const refresh = async () => redraw(list, table(columns, (await call("GET", "crons")).map(row), "None yet. Add one with `ondue cron add`."));
  return { parts: [el("section", "card", el("h2", "", "Crons"), list)], refresh };
}

export function daemons() {
  const [queues, list] = [el("div", ""), el("div", "stack")];
  const card = (/** @type {import("./api.js").Daemon} */ { id, version, started_ms, plugins }) => {
    const rows = plugins.map(({ executor, digest, concurrency, rate, grants, error }) => [
      executor,
      shortDigest(digest) ?? (error ? "not loaded" : "loading"),
      [concurrency && `${concurrency} at once`, rate].filter(Boolean).join(", "),
      el("div", "", el("div", "soft", grants.join(", ")), error && el("div", "red", error)),
    ]);
    const heading = el("div", "row apart", el("h2", "", id), el("span", "soft", `ondue ${version}, started `, moment(started_ms)));
    return el("section", "card", heading, table([["Executor"], ["Digest"], ["Limits", "wide"], ["Grants and errors", "wrap"]], rows, "No plugins."));
  };
  async function refresh() {
    /** @type {{name: string, server: string}[]} */
    const served = await call("GET", "queues");
    redraw(queues, table([["Queue"], ["Redis server"]], served.map(({ name, server }) => [name, server]), ""));
    redraw(list, ...(await call("GET", "daemons")).map(card));
  }
  return { parts: [el("section", "card", el("h2", "", "Queues"), queues), list], refresh };
}
