import type { GradientNorms } from "../data/messages";
import { type Child, h, svg } from "../view/dom";
import { NOTHING_PASSES } from "../view/format";
import { passes, type Scene } from "../view/scene";

const HEIGHT = 220;
const MARGIN = { left: 58, right: 16, top: 26, bottom: 34 };
const MOST_DOTS = 60;
const COLOURS = ["#2f7ed8", "#e07b00", "#1f9d55", "#a05dd8", "#00a3a3", "#d6529c", "#8a7a00", "#7a8694"];

interface Point {
  step: number;
  norm: number | null;
}

interface Line {
  rank: number;
  points: Point[];
}

/** Each rank's gradient norm by step, on a logarithmic scale. NaN and inf are crosses along the top. */
export function gradients(scene: Scene, width: number): Child {
  const all = scene.store.sections.gradients;
  if (!all) return h("div.empty", {}, "Values were not checked in this job, so there are no gradient norms.");
  const lines = all.filter(({ rank }) => passes(scene.choices, rank)).map((series) => lineOf(series, scene.now));
  if (all.length && !lines.length) return h("div.empty", {}, NOTHING_PASSES);
  if (!lines.some(({ points }) => points.length)) return h("div.empty", {}, "No backward pass has been seen yet.");
  const [{ cell, is_local }] = all;
  const title = `Gradient norm by step${cell ? ` of cell ${cell}` : ""}, ${is_local ? "before" : "after"} reduction`;
  const hidden = scene.store.histories.length - all.length;
  return h(
    "div.gradients",
    {},
    h(
      "header",
      {},
      h("span.faint", {}, title),
      lines.map(({ rank }) => h("span.series-name", { style: `--colour: ${colourOf(rank)}` }, `Rank ${rank}`)),
      hidden > 0 && h("span.faint", {}, `${hidden} more not shown`),
    ),
    plot(scene, lines, Math.max(width - 24, 240), title),
  );
}

function lineOf({ rank, steps, times, norms }: GradientNorms, now: number): Line {
  const points = steps.map((step, index) => ({ step, norm: norms[index] }));
  return { rank, points: points.filter(({ norm }, index) => times[index] <= now + 1 && norm !== 0) };
}

function colourOf(rank: number): string {
  return COLOURS[rank % COLOURS.length];
}

function plot(scene: Scene, lines: Line[], width: number, title: string): Child {
  const points = lines.flatMap((line) => line.points);
  const [first, last] = extent(points.map(({ step }) => step));
  const [least, most] = extent(points.flatMap(({ norm }) => (norm ? Math.log10(norm) : [])));
  const [low, high] = [least - 0.05, most + 0.05];
  const x = (step: number) =>
    MARGIN.left + 8 + ((step - first) / (last - first || 1)) * (width - MARGIN.left - MARGIN.right - 16);
  const y = (norm: number) =>
    MARGIN.top + ((high - Math.log10(norm)) / (high - low)) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  const levels = [0, 1, 2, 3].map((at) => Number((10 ** (least + ((most - least) * at) / 3)).toPrecision(2)));
  const bottom = HEIGHT - MARGIN.bottom;
  const warnings = scene.moment.diagnosis.findings.filter(({ step }) => step && step >= first && step <= last);
  const draw = ({ rank, points }: Line, index: number) => {
    const path = points.map(({ step, norm }, at) =>
      norm ? `${points[at - 1]?.norm ? "L" : "M"}${x(step)} ${y(norm)}` : "",
    );
    const isShown = ({ norm }: Point, at: number) =>
      points.length <= MOST_DOTS || (!norm && points[at - 1]?.norm !== null);
    const dot = ({ step, norm }: Point) => {
      const tip = svg("title", {}, `Rank ${rank}, step ${step}: ${norm ?? "NaN or inf"}`);
      const top = 6 + (index / lines.length) * 16;
      return norm
        ? svg("circle", { cx: x(step), cy: y(norm), r: 2 }, tip)
        : svg("path.cross", { d: `M${x(step) - 3} ${top - 3}l6 6m0 -6l-6 6` }, tip);
    };
    const group = { style: `--colour: ${colourOf(rank)}`, "data-rank": rank };
    return svg("g.series", group, svg("path", { d: path.join("") }), points.filter(isShown).map(dot));
  };
  return svg(
    "svg",
    { width, height: HEIGHT, role: "img", "aria-label": title },
    [...new Set(levels)]
      .filter((level) => y(level) <= bottom + 4 && y(level) >= MARGIN.top - 4)
      .map((level) => [
        svg("path.grid", { d: `M${MARGIN.left} ${y(level)}H${width - MARGIN.right}` }),
        svg("text", { x: MARGIN.left - 6, y: y(level) + 4, "text-anchor": "end" }, short(level)),
      ]),
    points.some(({ norm }) => norm === null) &&
      svg("text", { x: MARGIN.left - 6, y: 16, "text-anchor": "end" }, "NaN, inf"),
    ticks(first, last).map((step) => svg("text", { x: x(step), y: bottom + 15, "text-anchor": "middle" }, `${step}`)),
    warnings.map(({ step, kind }) => [
      svg("path.onset", { d: `M${x(step ?? 0)} 0V${bottom + 3}` }),
      svg("text.onset-name", { x: Math.min(Math.max(x(step ?? 0), 40), width - 40), y: bottom + 30 }, kind),
    ]),
    lines.map(draw),
  );
}

function extent(numbers: number[]): [number, number] {
  return numbers.length ? [Math.min(...numbers), Math.max(...numbers)] : [0, 0];
}

function ticks(first: number, last: number): number[] {
  const rough = Math.max((last - first) / 8, 1);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const pitch = decade * ([1, 2, 5].find((times) => times * decade >= rough) ?? 10);
  const start = Math.ceil(first / pitch);
  return Array.from({ length: Math.floor(last / pitch) - start + 1 }, (_, at) => (start + at) * pitch);
}

function short(number: number): string {
  return number >= 1e5 || number < 1e-3 ? number.toExponential(1) : `${number}`;
}
