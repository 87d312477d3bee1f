// Builds the project in the working directory into a component: `node build.mjs OUT.wasm [MAIN]`.

import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname } from "node:path";

import { BUNDLE, framesOf, placeOf } from "./src/stack.js";
import { bundle } from "./toolchain/bundle.mjs";
import { install } from "./toolchain/install.mjs";

const OLDEST_NODE = 20;
const NOISE = /@.*:\d+:\d+$|^(Stack:|Failed to initialize|Exception while|Additionally, some|Promise rejected but)/;

/**
 * What went wrong while the modules' top level ran, without the toolchain's own backtrace.
 * @param {string} report
 * @param {import("./src/stack.js").Places} places
 */
function readable(report, places) {
  const early = /unknown imported function: '([^'@]+)/.exec(report);
  if (early) {
    return (
      `a module's top level uses ${early[1]}. The top level runs once, at build time, so move random numbers, timers ` +
      "and fetch into the handler; load a package that needs them there too, with `await import(...)`"
    );
  }
  const lines = report.split(/\n(?:Error: the `componentize.wizer`|Caused by:)/)[0]?.split("\n") ?? [];
  const message = lines
    .filter((line) => line.trim() && !NOISE.test(line))
    .map((line) => line.replace(/\S*ondue-bundle\.js:(\d+):\d+/, (_, number) => placeOf(places, Number(number)) ?? ""));
  return [...message, ...framesOf(places, lines)].join("\n").trim() || report;
}

/** @param {string[]} args */
async function main([out, chosen]) {
  if (out === undefined) throw new Error("usage: node build.mjs OUT.wasm [MAIN]");
  if (parseInt(process.versions.node) < OLDEST_NODE) {
    const upgrade = process.platform === "darwin" ? "brew install node" : "sudo npx --yes n lts";
    throw new Error(`Node ${OLDEST_NODE} or newer is needed, not ${process.version}. To install it: ${upgrade}`);
  }
  const entry = chosen ?? JSON.parse(readFileSync("package.json", "utf8")).main;
  if (!entry || !existsSync(entry)) throw new Error(`"main" in package.json must name the handler's file: ${entry}`);

  const { build, componentize } = await install();
  const { code, places } = await bundle(build, entry);
  const { component } = await componentize(code, {
    sourceName: BUNDLE,
    witWorld: readFileSync(new URL("executor.wit", import.meta.url), "utf8"),
    worldName: "executor",
    disableFeatures: ["fetch-event"],
  }).catch((error) => {
    throw new Error(readable(error.message, places));
  });
  mkdirSync(dirname(out), { recursive: true });
  writeFileSync(out, component);
}

main(process.argv.slice(2)).catch((error) => {
  console.error(`error: ${error.message}`);
  process.exitCode = 1;
});
