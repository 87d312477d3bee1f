// The first page: counts, live charts, the forecast and the executors.

import { call, session, STATES } from "./api.js";
import { bars, lines } from "./charts.js";
import { badge, button, el, moment, number, redraw, shortDigest, span, table } from "./ui.js";

const SLOTS = 60;
const MOST_EXECUTORS = 200;
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

/** @typedef {{stats: import("./api.js").Stats, lateness: {seconds: number[], counts: number[]}}} Sample */

/** One more than the charts show, since each point is a difference. It outlives a visit to another page. */
const recent = { queue: "", samples: /** @type {Sample[]} */ ([]) };

export function overview() {
  const [notes, counts, executors] = [el("div", "row"), el("div", "counts"), el("div", "")];
  const [throughput, lateness, forecast] = [el("section", "card"), el("section", "card"), el("div", "")];
  const spans = ["5m", "1h", "24h", "30d"].map((value) => el("option", { selected: value === "1h" }, value));
  const ahead = el("select", { ariaLabel: "How far ahead", onchange: () => dispatchEvent(new Event("refresh")) }, ...spans);
  const coming = el("section", "card", el("div", "row apart", el("h2", "", "Falling due"), ahead), forecast);

  async function refresh() {
    const [stats, late, daemons, due] = await Promise.all([
      call("GET", "stats"),
      call("GET", "lateness"),
      call("GET", "daemons"),
      call("GET", "forecast", { span: ahead.value }),
    ]);
    remember({ stats, lateness: late });
    redraw(notes, ...warnings(stats));
    notes.hidden = !notes.firstChild;
    const card = (/** @type {import("./api.js").State} */ state) =>
      el("a", { className: "card", href: `#tasks?state=${state}` }, el("span", state, state), el("strong", "", number(stats[state])));
    redraw(counts, ...STATES.map(card));
    redraw(throughput, ...throughputChart());
    redraw(lateness, ...latenessChart());
    redraw(forecast, forecastChart(due));
    redraw(executors, ...executorTable(stats, daemons));
  }
  const charts = el("div", "charts", throughput, lateness, coming);
  return { parts: [notes, counts, charts, el("section", "card", el("h2", "", "Executors"), executors)], refresh };
}

/** @param {Sample} sample */
function remember(sample) {
  const gap = sample.stats.now_ms - (recent.samples.at(-1)?.stats.now_ms ?? 0);
  if (recent.queue !== session.queue || gap > 10_000) Object.assign(recent, { queue: session.queue, samples: [] });
  else if (gap < 700) return;
  recent.samples = [...recent.samples.slice(-SLOTS), sample];
}

/** @param {(before: Sample, after: Sample) => number | null} difference */
const series = (difference) => recent.samples.slice(1).map((after, index) => difference(recent.samples[index] ?? after, after));

/** @param {import("./api.js").Stats} stats */
function warnings(stats) {
  const resume = () => call("POST", "intake/resume").then(() => "Resumed the intake");
  return [
    stats.intake_paused && el("span", "row", badge("The intake is paused", "amber"), button("Resume", resume)),
    stats.implausible_scores > 0 && badge(`${number(stats.implausible_scores)} scored in micro- or nanoseconds`, "red"),
    !!stats.outbox?.waiting && el("span", "red", `The outbox is ${span(stats.outbox.lag_ms)} behind: ${stats.outbox.waiting}`),
  ];
}

function throughputChart() {
  const rates = series(({ stats: a }, { stats: b }) => (Math.max(b.done - a.done, 0) * 1000) / (b.now_ms - a.now_ms));
  const latest = `${number(Math.round(rates.at(-1) ?? 0))} done/s`;
  const axes = { label: `Throughput, now ${latest}`, from: "1 min ago", to: "now", format: compact };
  return [el("div", "row apart", el("h2", "", "Throughput"), el("span", "done", latest)), lines(axes, { done: rates }, SLOTS)];
}

function latenessChart() {
  // The upper bound of the bucket that holds the quantile, in ms.
  const quantile = (/** @type {number} */ part) =>
    series(({ lateness: before }, { lateness: { seconds, counts } }) => {
      const fresh = counts.map((count, index) => count - (before.counts[index] ?? 0));
      let left = fresh.reduce((sum, count) => sum + count) * part;
      return left > 0 ? 1000 * (seconds[fresh.findIndex((count) => (left -= count) <= 0)] ?? Math.max(...seconds)) : null;
    });
  const [median, tail] = [quantile(0.5), quantile(0.99)];
  const latest = (/** @type {(number | null)[]} */ values) => (values.at(-1) ? `≤ ${span(Number(values.at(-1)))}` : "–");
  const legend = el("span", "row", el("span", "blue", `p50 ${latest(median)}`), el("span", "amber", `p99 ${latest(tail)}`));
  // On a logarithmic scale from 0.1 ms, so that one held-back executor does not flatten the rest.
  const scaled = (/** @type {(number | null)[]} */ values) => values.map((ms) => ms && Math.log10(ms) + 1);
  const format = (/** @type {number} */ value) => span(10 ** (value - 1));
  const axes = { label: `Lateness, p99 ${latest(tail)}`, from: "1 min ago, on this daemon", to: "now", format };
  const chart = lines(axes, { amber: scaled(tail), blue: scaled(median) }, SLOTS);
  return [el("div", "row apart", el("h2", "", "Lateness"), legend), chart];
}

/** @param {{step_ms: number, overdue: number, steps: number[]}} forecast */
function forecastChart({ step_ms: step, overdue, steps }) {
  const [total, to] = [steps.reduce((sum, count) => sum + count), `in ${span(step * steps.length)}`];
  const axes = { label: `${total} tasks fall due ${to}`, from: overdue ? `${number(overdue)} due now` : "now", to, format: compact };
  return bars(axes, steps, (index) => `${number(steps[index] ?? 0)} within ${span(step * (index + 1))}`);
}

/**
 * @param {import("./api.js").Stats} stats
 * @param {import("./api.js").Daemon[]} daemons
 */
function executorTable(stats, daemons) {
  const counts = new Map(Object.entries(stats.executors));
  /** @type {Map<string, import("./api.js").Plugin[]>} */
  const plugins = new Map();
  for (const plugin of daemons.flatMap((daemon) => daemon.plugins)) {
    plugins.set(plugin.executor, [...(plugins.get(plugin.executor) ?? []), plugin]);
  }
  // If there are too many to show, those in trouble stay.
  const weight = (/** @type {string} */ name) =>
    plugins.get(name)?.some((plugin) => plugin.error) ? 1e15 : (counts.get(name)?.scheduled ?? 0) + (counts.get(name)?.dead ?? 0);
  const names = [...new Set([...counts.keys(), ...plugins.keys()])].sort((a, b) => weight(b) - weight(a));
  const rows = names.slice(0, MOST_EXECUTORS).sort().map((name) => executorRow(name, counts.get(name), plugins.get(name) ?? [], stats.now_ms));
  /** @type {[string, string?][]} */
  const columns = [["Executor"], ["Status"], ["Scheduled", "number"], ["Running", "number wide"], ["Done", "number wide"],
    ["Dead", "number wide"], ["Next due", "wide"], ["Plugin", "wrap wide"], [""]];
  const more = names.length > MOST_EXECUTORS && el("p", "soft", `These are the ${MOST_EXECUTORS} fullest of ${number(names.length)}.`);
  return [table(columns, rows, "No plugins and no tasks yet. Try `ondue new hello`, then `ondue build hello`."), more];
}

/**
 * @param {string} name
 * @param {import("./api.js").ExecutorStats | undefined} stats
 * @param {import("./api.js").Plugin[]} plugins
 * @param {number} now
 */
function executorRow(name, stats, plugins, now) {
  const link = (/** @type {string} */ state, /** @type {string} */ text) =>
    el("a", { href: `#tasks?${new URLSearchParams({ executor: name, state })}` }, text);
  const digests = [...new Set(plugins.flatMap((plugin) => plugin.digest ?? []))];
  const error = plugins.find((plugin) => plugin.error)?.error;
  const status = stats?.paused ? badge("paused", "amber")
    : error ? badge("load error", "red")
    : plugins.length === 0 ? badge("no plugin", "red")
    : digests.length === 0 ? badge("loading", "amber")
    : stats?.waiting ? badge(`waits: ${stats.waiting}`, "amber")
    : badge("serving", "done");
  const grants = [...new Set(plugins.flatMap((plugin) => plugin.grants))].join(", ");
  const plugin = el("div", "", el("div", "row", ...digests.map(shortDigest)), el("div", "soft", grants), error && el("div", "red", error));
  const [verb, did] = stats?.paused ? ["Resume", "Resumed"] : ["Pause", "Paused"];
  const toggle = button(verb, () => call("POST", `executors/${encodeURIComponent(name)}/${verb.toLowerCase()}`).then(() => `${did} ${name}`));
  toggle.ariaLabel = `${verb} ${name}`;
  const count = (/** @type {import("./api.js").State} */ state) => (stats?.[state] ? link(state, number(stats[state])) : el("span", "soft", "0"));
  return [link("", name), status, count("scheduled"), count("running"), count("done"), count("dead"), moment(stats?.next_due_ms ?? null, now), plugin, toggle];
}
