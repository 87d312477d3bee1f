// Signing in, choosing the page and the queue, and keeping the page fresh.

import { call, session, Unauthorized } from "./api.js";
import { crons, daemons } from "./lists.js";
import { overview } from "./overview.js";
import { addTask } from "./task.js";
import { tasks } from "./tasks.js";
import { ask, el, find, reason } from "./ui.js";

/** @typedef {{parts: Node[], refresh: (asked: boolean) => Promise<void>}} Page */

/** @type {Map<string, (search: URLSearchParams) => Page>} */
const PAGES = new Map(Object.entries({ overview, tasks, crons, daemons }));
const queues = /** @type {HTMLSelectElement} */ (find("#queue"));

/** @type {Page | undefined} */
let page;
let [signingIn, failed] = [false, false];

/** @param {string} token */
function keepToken(token) {
  session.token = token;
  sessionStorage.setItem("token", token);
}

function signIn() {
  if (signingIn) return;
  signingIn = true;
  const token = el("input", { type: "password", required: true, autocomplete: "current-password" });
  const form = ask("Sign in", [["The daemon's ONDUE_TOKEN", token]], async () => {
    keepToken(token.value.trim());
    await call("GET", "queues");
    return "";
  });
  form.addEventListener("close", () => (signingIn = false));
}

async function loadQueues() {
  /** @type {{name: string}[]} */
  const served = await call("GET", "queues");
  const selected = (/** @type {string} */ name) => name === sessionStorage.getItem("queue");
  queues.replaceChildren(...served.map(({ name }) => el("option", { value: name, selected: selected(name) }, name)));
  session.queue = queues.value;
}

/** @param {boolean} asked Whether the user did something, or only time passed. */
async function refresh(asked) {
  const trouble = find("#trouble");
  try {
    if (!session.queue) await loadQueues();
    await page?.refresh(asked || failed);
    [trouble.hidden, failed] = [true, false];
  } catch (error) {
    failed = true;
    if (error instanceof Unauthorized) return signIn();
    Object.assign(trouble, { hidden: false, textContent: `What is shown may be out of date: ${reason(error)}` });
  }
}

function route() {
  // A link carries the token in its fragment, which is sent nowhere; it is taken out of the history at once.
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    keepToken(token);
    history.replaceState(null, "", "#overview");
  }
  const [wanted = "", search] = location.hash.slice(1).split("?");
  const name = PAGES.has(wanted) ? wanted : "overview";
  const wasSearching = document.activeElement?.id === "search";
  page = PAGES.get(name)?.(new URLSearchParams(search));
  find("main").replaceChildren(...(page?.parts ?? []));
  if (wasSearching) document.getElementById("search")?.focus();
  for (const link of find("nav").querySelectorAll("a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  void refresh(true);
}

/** @param {KeyboardEvent} event */
function shortcut(event) {
  const isTyping = event.target instanceof Element && event.target.closest("input, textarea, select, dialog");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !["n", "/"].includes(event.key)) return;
  event.preventDefault();
  if (event.key === "n") return addTask();
  if (!location.hash.startsWith("#tasks")) {
    history.pushState(null, "", "#tasks");
    route();
  }
  find("#search").focus();
}

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";
find("#theme").addEventListener("click", () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (root.dataset.theme = isDark ? "light" : "dark"));
});
find("#add").addEventListener("click", addTask);
queues.addEventListener("change", () => {
  sessionStorage.setItem("queue", (session.queue = queues.value));
  route();
});
addEventListener("hashchange", route);
addEventListener("refresh", () => void refresh(true));
addEventListener("keydown", shortcut);

route();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, 1000));
  if (!document.hidden && !signingIn) await refresh(false);
}
