// Small SVG charts.

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [390, 150, 54, 8, 128];

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 */
function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @typedef {{label: string, from: string, to: string, format: (value: number) => string}} Axes */

/**
 * @param {Axes} axes
 * @param {number} largest
 * @param {(y: (value: number) => number) => Node[]} draw
 */
function chart({ label, from, to, format }, largest, draw) {
  const power = 10 ** Math.floor(Math.log10(Math.max(largest, 2)));
  const top = power * ([2, 4, 6].find((step) => step * power >= largest) ?? 10);
  const y = (/** @type {number} */ value) => BOTTOM - ((BOTTOM - TOP) * value) / top;
  const grid = [0, top / 2, top].flatMap((value) => [
    svg("line", { class: "grid", x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const ends = [
    svg("text", { x: LEFT, y: HEIGHT - 5 }, from),
    svg("text", { x: WIDTH, y: HEIGHT - 5, "text-anchor": "end" }, to),
  ];
  return svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label }, ...grid, ...ends, ...draw(y));
}

/**
 * @param {Axes} axes
 * @param {Record<string, (number | null)[]>} series By class. The latest is last, and null is a gap.
 * @param {number} slots
 */
export function lines(axes, series, slots) {
  const largest = Math.max(0, ...Object.values(series).flat().map(Number));
  return chart(axes, largest, (y) =>
    Object.entries(series).map(([kind, values]) => {
      const steps = values.map((value, index) => {
        const x = WIDTH - 2 - ((values.length - 1 - index) * (WIDTH - 2 - LEFT)) / (slots - 1);
        if (value === null) return "";
        return (values[index - 1] ?? null) === null ? `M${x} ${y(value)}h0` : `L${x} ${y(value)}`;
      });
      return svg("path", { class: `trace ${kind}`, d: steps.join("") });
    }),
  );
}

/**
 * @param {Axes} axes
 * @param {number[]} values
 * @param {(index: number) => string} describe
 */
export function bars(axes, values, describe) {
  const each = (WIDTH - LEFT) / values.length;
  return chart(axes, Math.max(...values), (y) =>
    values.map((value, index) => {
      const height = value && Math.max(BOTTOM - y(value), 2);
      const box = { class: "bar", x: LEFT + index * each + 1, y: BOTTOM - height, width: each - 2, height, rx: 1.5 };
      return svg("rect", box, svg("title", {}, describe(index)));
    }),
  );
}
