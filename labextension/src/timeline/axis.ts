/** The time axis, and the marks for cells, dumps and aborts. */

import type { Mark } from "../data/messages";
import { count, instant } from "../view/format";
import { AXIS_HEIGHT, type Layout } from "./layout";

type Context = CanvasRenderingContext2D;
const TICK_PITCH = 110;
const TICKS_Y = 11;
const MARKS_Y = 30;

interface Look {
  label?: string;
  colour: "faint" | "accent" | "wait" | "fault";
  /** Where flags collide, the heaviest is kept, and then the latest. */
  weight: number;
}

const LOOKS = new Map<string, Look>([
  ["dump", { colour: "accent", weight: 0 }],
  ["limit_ended", { label: "limit ended", colour: "faint", weight: 0 }],
  ["notice", { label: "needs attention", colour: "wait", weight: 1 }],
  ["nonfinite", { label: "first NaN", colour: "wait", weight: 3 }],
  ["diverged", { label: "replicas differ", colour: "wait", weight: 3 }],
  ["same_data", { label: "same data", colour: "wait", weight: 3 }],
  ["crossed", { label: "crossed keys", colour: "wait", weight: 3 }],
  ["stuck", { label: "not freed", colour: "fault", weight: 2 }],
  ["cell", { colour: "faint", weight: 1 }],
  ["unabortable", { label: "abort may fail", colour: "wait", weight: 2 }],
  ["unrecorded", { label: "not recorded", colour: "wait", weight: 3 }],
  ["graph", { label: "CUDA graph", colour: "fault", weight: 4 }],
  ["off", { label: "recorder off", colour: "fault", weight: 4 }],
]);

function lookOf({ kind }: Mark): Look {
  return LOOKS.get(kind) ?? { colour: "fault", weight: 4 };
}

export function paintAxis(context: Context, layout: Layout): void {
  const { theme, choices } = layout.scene;
  const step = tickStep(TICK_PITCH / layout.scale);
  for (let tick = Math.max(0, Math.ceil(layout.start / step)); tick * step < layout.end; tick++) {
    const x = Math.round(layout.x(tick * step));
    context.fillStyle = `${theme.faint}30`;
    context.fillRect(x, 4, 1, layout.height);
    context.fillStyle = theme.faint;
    const label = instant(tick * step, step);
    if (x + context.measureText(label).width + 6 < layout.width) context.fillText(label, x + 4, TICKS_Y);
  }
  context.fillStyle = theme.rule;
  context.fillRect(0, AXIS_HEIGHT - 1, layout.width, 1);
  context.fillRect(layout.gutter - 1, 0, 1, layout.height);
  paintMarks(context, layout);
  if (choices.at !== null && choices.at >= layout.start) {
    context.fillStyle = theme.accent;
    context.fillRect(layout.x(choices.at) - 1, 0, 2, layout.height);
  }
}

function tickStep(least: number): number {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
}

function paintMarks(context: Context, layout: Layout): void {
  const { theme } = layout.scene;
  const colour = (mark: Mark) => theme[lookOf(mark).colour];
  const marks = visibleMarks(layout).sort(([a], [b]) => lookOf(a).weight - lookOf(b).weight);
  for (const [mark, x] of marks) {
    context.fillStyle = `${colour(mark)}80`;
    context.fillRect(x, MARKS_Y, 1, layout.height);
  }
  const flags: [left: number, right: number][] = [];
  for (const [mark, x] of marks.reverse()) {
    const label = markLabel(mark);
    const width = context.measureText(label).width + 10;
    const isFree = (left: number) =>
      left >= layout.gutter &&
      left + width <= layout.width &&
      flags.every(([from, to]) => left > to || left + width < from);
    const left = [x, x - width + 1].find(isFree);
    if (left === undefined) continue;
    flags.push([left, left + width]);
    context.fillStyle = colour(mark);
    context.fillRect(left, MARKS_Y - 8, width, 15);
    context.fillStyle = theme.background;
    context.fillText(label, left + 5, MARKS_Y);
  }
}

export function visibleMarks(layout: Layout): [Mark, number][] {
  const stop = Math.min(layout.end, layout.scene.now);
  return layout.scene.store.sections.marks
    .filter(({ time }) => time !== null && time >= layout.start && time <= stop)
    .map((mark) => [mark, Math.round(layout.x(mark.time ?? 0))]);
}

function markLabel(mark: Mark): string {
  return mark.kind === "cell" ? `cell ${mark.number}` : (lookOf(mark).label ?? mark.kind);
}

export function describeMark(mark: Mark, marks: Mark[]): string {
  const subject = subjectOf(mark, marks) || "a group";
  const description = {
    cell: `Cell ${mark.number} began.`,
    gap: `${count(mark.number, "operation")} of rank ${mark.rank} were overwritten before they were read.`,
    graph: `Rank ${mark.rank} captured a CUDA graph whose replays cannot be seen.`,
    off: `Rank ${mark.rank} stopped recording. ${mark.text}`,
    unrecorded: `On rank ${mark.rank}, ${subject} is not recorded. A hang there is not seen.`,
    unabortable: `On rank ${mark.rank}, Abort may not be able to free or rebuild ${subject}.`,
    limit_ended: `On rank ${mark.rank}, ${subject} no longer limits recording or Abort.`,
  }[mark.kind];
  return description ?? (mark.text ? `${mark.kind}: ${mark.text}` : mark.kind);
}

/** The end of a limit has only the rank and number of the mark that began it. */
function subjectOf(mark: Mark, marks: Mark[]): string | undefined {
  if (mark.kind !== "limit_ended") return mark.text;
  const began = ({ kind, rank, number }: Mark) =>
    (kind === "unrecorded" || kind === "unabortable") && rank === mark.rank && number === mark.number;
  return marks.slice(0, marks.indexOf(mark)).findLast(began)?.text;
}
