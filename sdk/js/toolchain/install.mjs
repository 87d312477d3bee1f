// Keeps node_modules up to date with the project's dependencies and the pinned toolchain.

import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { pathToFileURL } from "node:url";

const TOOLCHAIN = {
  "@bytecodealliance/componentize-js": "0.23.0",
  "@bytecodealliance/jco": "1.42.0",
  esbuild: "0.28.2",
};
// A folder of its own, which npm leaves alone, keeps the toolchain out of the project's lock file.
const HOME = resolve("node_modules/.ondue");

/**
 * @param {string} folder
 * @param {string} stamp
 * @param {string} what
 * @param {string[]} flags
 */
function npmInstall(folder, stamp, what, flags) {
  const fingerprint = () =>
    ["package.json", "package-lock.json"]
      .map((name) => join(folder, name))
      .map((path) => (existsSync(path) ? readFileSync(path, "utf8") : ""))
      .join("");
  if (existsSync(stamp) && readFileSync(stamp, "utf8") === fingerprint()) return;
  console.error(`Installing ${what}`);
  const command = ["install", "--no-audit", "--no-fund", "--loglevel=error", ...flags];
  const { error, status } = spawnSync("npm", command, { cwd: folder, stdio: ["ignore", 2, 2] });
  if (error) {
    const install = process.platform === "darwin" ? "brew install node" : "sudo apt-get install npm";
    throw new Error(`npm cannot be run (${error.message}). To install it: ${install}`);
  }
  if (status !== 0) throw new Error(`npm could not install ${what}`);
  mkdirSync(HOME, { recursive: true });
  writeFileSync(stamp, fingerprint());
}

/** @returns {Promise<{ build: typeof import("esbuild").build, componentize: Componentize }>} */
export async function install() {
  npmInstall(".", join(HOME, "project.stamp"), "the project's dependencies", []);
  writeFileSync(join(HOME, "package.json"), JSON.stringify({ private: true, dependencies: TOOLCHAIN }));
  npmInstall(HOME, join(HOME, "toolchain.stamp"), "the toolchain into node_modules/.ondue", ["--ignore-scripts"]);
  const entry = join(HOME, "toolchain.mjs");
  writeFileSync(entry, 'export { build } from "esbuild";\nexport * from "@bytecodealliance/componentize-js";\n');
  return import(pathToFileURL(entry).href);
}

/** @typedef {(source: string, options: object) => Promise<{ component: Uint8Array }>} Componentize */
