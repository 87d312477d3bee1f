// Building the page. Text only ever becomes text nodes, never markup.

/** @typedef {Node | string | null | undefined | false} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> | string} properties A string is the class.
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function el(tag, properties, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
  return element;
}

/** @param {string} selector */
export const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/**
 * Replaces what is shown, unless it is the same or partly selected, and keeps the keyboard's and the scroll's place.
 * @param {HTMLElement} parent
 * @param {Child[]} children
 */
export function redraw(parent, ...children) {
  const next = el("div", "", ...children);
  const selection = getSelection();
  if (next.innerHTML === parent.innerHTML) return;
  if (selection && !selection.isCollapsed && parent.contains(selection.anchorNode)) return;
  const controls = () => [.../** @type {NodeListOf<HTMLElement>} */ (parent.querySelectorAll("a, button"))];
  const focused = controls().findIndex((control) => control === document.activeElement);
  const left = parent.querySelector(".scroll")?.scrollLeft ?? 0;
  parent.replaceChildren(...next.childNodes);
  parent.querySelector(".scroll")?.scrollTo({ left });
  controls()[focused]?.focus({ preventScroll: true });
}

/**
 * @param {[title: string, className?: string][]} columns
 * @param {Child[][]} rows
 * @param {string} empty
 */
export function table(columns, rows, empty) {
  if (rows.length === 0) return el("p", "soft", empty);
  const head = el("tr", "", ...columns.map(([title, kind]) => el("th", { className: kind ?? "", scope: "col" }, title)));
  const body = rows.map((row) => el("tr", "", ...row.map((cell, index) => el("td", columns[index]?.[1] ?? "", cell))));
  return el("div", "scroll", el("table", "", el("thead", "", head), el("tbody", "", ...body)));
}

/**
 * A button whose action returns what to tell the user, if anything.
 * @param {string} label
 * @param {() => Promise<string | void> | void} action
 * @param {string} [className]
 */
export function button(label, action, className = "") {
  const onclick = async () => {
    try {
      toast((await action()) ?? "");
    } catch (error) {
      toast(reason(error));
    }
    dispatchEvent(new Event("refresh"));
  };
  return el("button", { type: "button", className, onclick }, label);
}

/** @param {unknown} error */
export const reason = (error) => (error instanceof Error ? error.message : String(error));

let toastTimer = 0;

/** @param {string} text */
export function toast(text) {
  if (!text) return;
  const element = find("#toast");
  // Only what is inside a modal dialog shows above it.
  ([...document.querySelectorAll("dialog[open]")].at(-1) ?? document.body).append(element);
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = window.setTimeout(() => (element.textContent = ""), 5000);
}

/**
 * @param {string} title
 * @param {Child[]} children
 */
export function dialog(title, ...children) {
  const close = el("button", { type: "button", onclick: () => element.close() }, "Close");
  const heading = el("div", "row apart", el("h2", "", title), close);
  const element = el("dialog", { ariaLabel: title }, el("div", "stack", heading, ...children));
  element.addEventListener("close", () => {
    document.body.append(find("#toast"));
    element.remove();
  });
  document.body.append(element);
  element.showModal();
  return element;
}

/**
 * A dialog that stays open, with the reason, until `submit` succeeds.
 * @param {string} title
 * @param {[label: string, input: HTMLInputElement | HTMLTextAreaElement][]} fields
 * @param {() => Promise<string>} submit
 */
export function ask(title, fields, submit) {
  const error = el("p", { className: "red", role: "alert" });
  const labels = fields.map(([label, input]) => el("label", "", label, input));
  const form = el("form", "stack", ...labels, error, el("div", "row", el("button", "primary", title)));
  const element = dialog(title, form);
  fields[0]?.[1].focus();
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    try {
      const message = await submit();
      element.close();
      toast(message);
      dispatchEvent(new Event("refresh"));
    } catch (failure) {
      error.textContent = reason(failure);
    }
  });
  return element;
}

/** @param {number} value */
export const number = (value) => value.toLocaleString("en");

/** @param {string} text @param {string} [kind] */
export const badge = (text, kind = text) => el("span", `badge ${kind}`, text);

/** @param {string?} digest */
export const shortDigest = (digest) => digest && el("code", { title: digest }, digest.slice(0, 12));

/** @param {number} ms */
export function span(ms) {
  /** @type {[number, string][]} */
  const units = [[86_400_000, "d"], [3_600_000, "h"], [60_000, "min"], [1000, "s"]];
  const [size, unit] = units.find(([size]) => ms >= size) ?? [1, "ms"];
  return `${Number((ms / size).toFixed(ms < 10 * size ? 1 : 0))} ${unit}`;
}

/**
 * @param {number?} ms
 * @param {number} [now]
 */
export function moment(ms, now = Date.now()) {
  if (ms === null) return null;
  const distance = Math.abs(ms - now);
  const words = distance < 1000 ? "now" : ms > now ? `in ${span(distance)}` : `${span(distance)} ago`;
  return el("time", { title: new Date(ms).toLocaleString() }, words);
}
