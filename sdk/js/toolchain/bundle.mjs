// Makes one module of the project, its dependencies and the SDK, and records where each line came from.

import { SourceMap } from "node:module";
import { join, relative, resolve } from "node:path";
import { fileURLToPath } from "node:url";

import { BUNDLE, PLACES } from "../src/stack.js";

const SOURCES = fileURLToPath(new URL("../src", import.meta.url));

/**
 * @param {typeof import("esbuild").build} build
 * @param {string} main
 */
export async function bundle(build, main) {
  const contents = `
    import { serve } from ${JSON.stringify(join(SOURCES, "component.js"))};
    import handle from ${JSON.stringify(resolve(main))};
    export const handler = serve(handle);`;
  const { outputFiles } = await build({
    stdin: { contents, resolveDir: process.cwd(), sourcefile: "<entry>" },
    // Two copies of the SDK would not share the running task.
    alias: { "ondue-sdk": join(SOURCES, "index.js"), "ondue-sdk/kysely": join(SOURCES, "sql/kysely.js") },
    external: ["ondue:*"],
    bundle: true,
    format: "esm",
    // The engine has the web's interfaces, and none of Node's.
    platform: "browser",
    conditions: ["worker", "module"],
    target: "es2023",
    outfile: BUNDLE,
    sourcemap: "external",
    sourcesContent: false,
    write: false,
    logLevel: "warning",
  }).catch(() => {
    throw new Error(`cannot bundle ${main}`);
  });
  const [code = "", map = ""] = [".js", ".map"].map((end) => outputFiles.find(({ path }) => path.endsWith(end))?.text);
  const places = placesOf(code, new SourceMap(JSON.parse(map)));
  return { code: `${code}globalThis.${PLACES} = ${JSON.stringify(JSON.stringify(places))};\n`, places };
}

/**
 * @param {string} code
 * @param {SourceMap} map
 * @returns {import("../src/stack.js").Places}
 */
function placesOf(code, map) {
  /** @type {string[]} */
  const files = [];
  const lines = code.split("\n").map((line, at) => {
    const entry = map.findEntry(at, line.search(/\S|$/));
    if (!("originalSource" in entry) || entry.generatedLine !== at) return null;
    const file = entry.originalSource;
    if (file === "<entry>" || !relative(SOURCES, file).startsWith("..")) return null;
    if (!files.includes(file)) files.push(file);
    return /** @type {[number, number]} */ ([files.indexOf(file), entry.originalLine + 1]);
  });
  return { files, lines };
}
