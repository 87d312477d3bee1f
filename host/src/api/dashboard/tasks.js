// The page that searches tasks.

import { call, STATES } from "./api.js";
import { showTask } from "./task.js";
import { ask, badge, button, el, moment, number, reason, redraw, table, toast } from "./ui.js";

const PAGE = 50;
/** Each call looks at a bounded number of tasks, so a search that finds little takes several. */
const CALLS_A_STEP = 10;

/** @param {URLSearchParams} search */
export function tasks(search) {
  const filter = Object.fromEntries(["state", "executor", "match"].map((name) => [name, search.get(name) ?? ""]));
  const options = ["", ...STATES].map((value) => el("option", { value, selected: value === filter.state }, value || "any state"));
  const state = el("select", { ariaLabel: "State", onchange: () => form.requestSubmit() }, ...options);
  const executor = el("input", { ariaLabel: "Executor", placeholder: "executor", value: filter.executor });
  const match = el("input", { id: "search", type: "search", className: "grow", ariaLabel: "Search", value: filter.match });
  match.placeholder = "id, group or text in the param";
  const retryAll = filter.state === "dead" && button("Retry all of these", () => confirmRetry(filter));
  const form = el("form", { className: "row", role: "search" }, match, executor, state, el("button", "", "Search"), retryAll);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    location.hash = `tasks?${new URLSearchParams({ match: match.value.trim(), executor: executor.value.trim(), state: state.value })}`;
    dispatchEvent(new Event("refresh"));
  });

  const results = el("div", "stack", el("p", "soft", "Searching…"));
  /** @type {import("./api.js").Task[]} */
  let found = [];
  let cursor = "";

  /** @param {import("./api.js").Task[]} before @param {string} from */
  async function load(before, from) {
    // An exact id needs no search.
    const byId = !from && filter.match && !filter.state && !filter.executor;
    const exact = byId ? await call("GET", `tasks/${encodeURIComponent(filter.match ?? "")}`).catch(() => null) : null;
    let [more, next] = exact ? [[exact], ""] : [[], from];
    if (exact) redraw(results, listing([exact], true));
    for (let calls = 0; calls < CALLS_A_STEP && more.length < PAGE && (calls === 0 || next) && results.isConnected; calls++) {
      const page = await call("GET", "tasks", { ...filter, cursor: next, limit: String(PAGE - more.length) });
      more = [...more, ...page.tasks.filter((/** @type {import("./api.js").Task} */ task) => task.id !== exact?.id)];
      next = page.next ?? "";
    }
    [found, cursor] = [[...before, ...more], next];
    const goOn = el("button", { onclick: () => load(found, cursor).catch((error) => toast(reason(error))) });
    goOn.textContent = more.length < PAGE ? "Search further" : "Show more";
    redraw(results, listing(found, Boolean(cursor)), cursor && el("div", "row", goOn));
  }

  // A search may be costly, and its rows should stay put, so it is run again only after a change.
  const refresh = async (/** @type {boolean} */ asked) => (asked ? load([], "") : undefined);
  return { parts: [el("section", "card", form, results)], refresh };
}

/**
 * @param {import("./api.js").Task[]} found
 * @param {boolean} unfinished
 */
function listing(found, unfinished) {
  const rows = found.map((task) => {
    const open = el("a", { href: location.hash, onclick: (event) => (event.preventDefault(), showTask(task)) }, task.id || "(no id yet)");
    const detail = el("code", task.error ? "red" : "soft", (task.error ?? JSON.stringify(task.param)).slice(0, 200));
    return [open, task.executor, badge(task.state), moment(task.due_ms), String(task.attempts), detail];
  });
  /** @type {[string, string?][]} */
  const columns = [["Id"], ["Executor", "wide"], ["State"], ["Due"], ["Attempts", "number wide"], ["Param or error", "wide"]];
  return table(columns, rows, unfinished ? "No match so far." : "No task matches.");
}

/** @param {Record<string, string>} given */
async function confirmRetry(given) {
  const filter = Object.fromEntries(Object.entries(given).filter(([, value]) => value));
  const retry = (/** @type {boolean} */ dry_run) => call("POST", "bulk/retry", {}, JSON.stringify({ filter, dry_run }));
  ask(`Retry ${number((await retry(true)).changed)} dead`, [], async () => `Retried ${number((await retry(false)).changed)}`);
}
