// Uses the dashboard as a person would. The Rust test of the same name sets up the daemon and its tasks.
// Usage: node dashboard.mjs URL TOKEN

/* global document, getComputedStyle, innerWidth -- in functions that run in the page */

import assert from "node:assert/strict";

import { launch } from "./launch.mjs";

const [url = "", token = ""] = process.argv.slice(2);
const NASTY = "<img src=x onerror=window.hacked=1>";

const browser = await launch();
try {
  const page = await browser.newPage({ viewport: { width: 1280, height: 800 }, colorScheme: "light" });
  page.setDefaultTimeout(60_000);
  /** @type {string[]} */
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
  const press = (/** @type {string} */ name) => page.getByRole("button", { name, exact: true }).last().click();
  const see = (/** @type {string} */ text) => page.getByText(text).first().waitFor();

  await page.goto(url);
  await page.getByLabel("ONDUE_TOKEN").fill("wrong");
  await page.keyboard.press("Enter");
  await see("The token was refused.");
  await page.goto("about:blank");
  await page.goto(`${url}#token=${token}`);
  for (const text of ["no plugin", "load error", "it is not WebAssembly", "done/s", "120 due now"]) await see(text);
  assert(!page.url().includes(token));

  // By keyboard alone.
  await page.keyboard.press("n");
  await page.keyboard.type("probe");
  for (const text of ['[["value", 1893456789012345679]]', "2h", "from-the-page"]) {
    await page.keyboard.press("Tab");
    await page.keyboard.press("Control+A");
    await page.keyboard.type(text);
  }
  await page.keyboard.press("Enter");
  await see("Added from-the-page");
  await page.keyboard.press("/");
  await page.keyboard.type("from-the");
  await page.keyboard.press("Enter");
  await page.waitForFunction(() => document.querySelectorAll("tbody tr").length === 1);
  await page.getByRole("link", { name: "from-the-page" }).press("Enter");
  await page.getByRole("dialog").getByText("1893456789012345679").waitFor();

  await press("Move");
  await page.getByLabel("Due:").fill("3 days");
  await press("Move");
  await page.getByRole("dialog").getByText("in 3 d").waitFor();
  await press("Cancel task");
  await press("Retry now");
  await page.getByRole("dialog").getByText("Result").waitFor();
  await page.keyboard.press("Escape");

  await page.goto(`${url}#tasks?executor=absent`);
  await press("Show more");
  await see("waiting:099");

  await page.goto(`${url}#tasks?state=dead`);
  await page.getByRole("link", { name: NASTY }).click();
  await see("Attempt 2 failed");
  assert.equal(await page.locator("dialog section pre").first().textContent(), NASTY);
  assert.equal(await page.locator("main img, dialog img").count(), 0);
  await page.keyboard.press("Escape");
  await press("Retry all of these");
  await press("Retry 1 dead");
  await see("Retried 1");

  for (const [name, text] of Object.entries({ Crons: "0 3 * * *", Daemons: "Redis server", Overview: "Throughput" })) {
    await page.getByRole("link", { name }).click();
    await see(text);
  }
  await press("Pause probe");
  await see("Paused probe");

  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await press("Switch between light and dark");
  assert.equal(await background(), light);

  await page.setViewportSize({ width: 360, height: 740 });
  for (const name of ["overview", "tasks", "crons", "daemons"]) {
    await page.goto(`${url}#${name}`);
    await page.locator("tbody tr").first().waitFor();
    assert(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `${name} is too wide`);
  }
  assert.deepEqual(faults, []);
} finally {
  await browser.close();
}
