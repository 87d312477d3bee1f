// Stack frames in terms of the project's files, not the bundle's lines.

export const BUNDLE = "ondue-bundle.js";
/** The global in which the build leaves the `Places`, as JSON, so that only a task that needs them reads them. */
export const PLACES = "__onduePlaces";
const MOST_FRAMES = 20;

/**
 * For each line of the bundle, an index into `files` and a line there; or null for the SDK's and the bundler's lines.
 * @typedef {{ files: string[], lines: ([number, number] | null)[] }} Places
 */

/**
 * @param {Places} places
 * @param {number} bundleLine
 */
export function placeOf({ files, lines }, bundleLine) {
  const place = lines[bundleLine - 1];
  return place ? `${files[place[0]]}:${place[1]}` : undefined;
}

/** @param {Error} error */
export function stackOf(error) {
  const lines = String(error.stack ?? "").split("\n");
  const table = Reflect.get(globalThis, PLACES);
  // Under Node, the frames already name the sources.
  if (table === undefined) return lines.filter((line) => /^\s+at /.test(line));
  return framesOf(JSON.parse(table), lines);
}

/**
 * @param {Places} places
 * @param {string[]} lines SpiderMonkey's, such as `handle@ondue-bundle.js:12:3`.
 */
export function framesOf(places, lines) {
  const frames = lines.flatMap((line) => {
    const [, name, file, number] = /^\s*(?:async\*)?(.*?)@(.*):(\d+):\d+$/.exec(line) ?? [];
    const place = file?.endsWith(BUNDLE) && placeOf(places, Number(number));
    return place ? [`    at ${name || "<anonymous>"} (${place})`] : [];
  });
  return frames.slice(0, MOST_FRAMES);
}
