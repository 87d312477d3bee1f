// One task: its facts, its failed attempts and what can be done to it; and the form that adds one.

import { call } from "./api.js";
import { ask, badge, button, dialog, el, moment, redraw, shortDigest } from "./ui.js";

const MOST_CHARACTERS = 20_000;
const WHEN = "Due: a delay such as 30m, or a time such as 2027-03-01 09:00";

/** @param {string} text */
function when(text) {
  const isTime = /^\d{4}-|^\d{10}/.test(text.trim());
  return isTime ? { at: text, tz: Intl.DateTimeFormat().resolvedOptions().timeZone } : { in: text.trim() || "0s" };
}

/** @param {import("./api.js").Task} task */
export function showTask(task) {
  const [body, path] = [el("div", "stack"), `tasks/${encodeURIComponent(task.id)}`];
  const element = dialog(task.id || "An incoming member", body);
  const draw = (/** @type {import("./api.js").Task} */ now) => redraw(body, actions(now, path, element), facts(now), ...failures(now));
  draw(task);
  if (task.state === "incoming") return;
  // The page behind shows any trouble with the connection.
  const update = () => call("GET", path).then(draw, () => {});
  const timer = setInterval(update, 1000);
  addEventListener("refresh", update);
  element.addEventListener("close", () => {
    clearInterval(timer);
    removeEventListener("refresh", update);
  });
  void update();
}

/**
 * @param {import("./api.js").Task} task
 * @param {string} path
 * @param {HTMLDialogElement} element
 */
function actions({ state, attempts, executor }, path, element) {
  if (state === "incoming") return el("p", "soft", "Until it is due it belongs to its producer: ZREM cancels it, and ZADD moves it.");
  const move = () => {
    const time = el("input", { required: true });
    ask("Move", [[WHEN, time]], () => call("POST", `${path}/move`, {}, JSON.stringify(when(time.value))).then(() => "Moved"));
  };
  const remove = () => void ask("Delete for good", [], () => call("POST", `${path}/delete`).then(() => (element.close(), "Deleted")));
  const isPending = state === "scheduled" || state === "running";
  const mayRetry = executor && state !== "running" && (!isPending || attempts > 0);
  return el("div", "row",
    mayRetry && button("Retry now", () => call("POST", `${path}/retry`).then(() => "Scheduled to run now")),
    state === "scheduled" && button("Move", move),
    isPending && button("Cancel task", () => call("DELETE", path).then(() => "Cancelled"), "danger"),
    state !== "running" && button("Delete", remove, "danger"),
  );
}

/** @param {string} text */
const block = (text) => el("pre", "", text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS)}…` : text);

/** @param {number?} ms */
const exactly = (ms) => ms !== null && el("span", "", `${new Date(ms).toLocaleString()} `, el("span", "soft", moment(ms)));

/** @param {import("./api.js").Task} task */
function facts(task) {
  const waiting = task.waiting && el("span", "amber", ` waiting: ${task.waiting.replace("_", " ")}`);
  const member = task.member ?? task.member_base64;
  /** @type {[string, import("./ui.js").Child][]} */
  const rows = task.details_dropped ? [
    ["State", el("span", "", badge(task.state), " Its details were dropped from the history.")],
    ["Finished", exactly(task.finished_ms)],
  ] : [
    ["State", el("span", "", badge(task.state), waiting)],
    ["Executor", task.executor],
    ["Group", task.group],
    ["Due", exactly(task.due_ms)],
    ["Started", exactly(task.started_ms)],
    ["Finished", exactly(task.finished_ms)],
    ["Attempts", `${task.attempts}${task.lost_leases ? `; leases lost: ${task.lost_leases}` : ""}`],
    ["Plugin", shortDigest(task.digest)],
    ["Error", task.error && el("span", "red", task.error)],
    ["Param", block(JSON.stringify(task.param, null, 2))],
    ["Result", task.result !== null && block(JSON.stringify(task.result, null, 2))],
    ["Member", member && block(member)],
  ];
  return el("dl", "", ...rows.filter(([, value]) => value).flatMap(([name, value]) => [el("dt", "", name), el("dd", "", value)]));
}

/** @param {import("./api.js").Task} task */
function failures(task) {
  return [...task.failures].reverse().map(({ attempt, at_ms, digest, error, logs }) =>
    el("section", "card",
      el("div", "row", el("h3", "", `Attempt ${attempt} failed`), exactly(at_ms), shortDigest(digest)),
      el("p", "red wrap", error),
      logs.length > 0 && block(logs.join("\n")),
    ),
  );
}

export function addTask() {
  const [executor, time, id, group] = [el("input", { required: true }), el("input", ""), el("input", ""), el("input", "")];
  const param = el("textarea", { rows: 4, value: "{}", spellcheck: false });
  /** @type {Parameters<typeof ask>[1]} */
  const fields = [["Executor", executor], ["Param (JSON)", param], [WHEN, time], ["Id (optional)", id], ["Group (optional)", group]];
  ask("Add task", fields, async () => {
    JSON.parse(param.value);
    const rest = { executor: executor.value.trim(), id: id.value || undefined, group: group.value || undefined, ...when(time.value) };
    // The param is spliced in as it was typed, since parsing would round large numbers.
    const added = await call("POST", "tasks", {}, `{"param":${param.value},${JSON.stringify(rest).slice(1)}`);
    return `Added ${added.id}`;
  });
}
