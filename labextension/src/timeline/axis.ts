/** The time axis, and the marks for cells, dumps and aborts. */

import type { Mark } from "../data/wire";
import { count, instant } from "../view/words";
import { AXIS_HEIGHT, type Layout } from "./layout";

type Context = CanvasRenderingContext2D;
const TICK_PITCH = 110;
const TICKS_Y = 11;
const MARKS_Y = 30;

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
  // From right to left, so that where labels collide the latest is kept.
  let taken = Infinity;
  let drawn = Infinity;
  for (const [mark, x] of visibleMarks(layout).reverse()) {
    if (drawn - x < 2) continue;
    drawn = x;
    const colour = mark.kind === "cell" ? theme.faint : mark.kind === "dump" ? theme.accent : theme.fault;
    context.fillStyle = mark.kind === "cell" ? `${colour}70` : colour;
    context.fillRect(x, MARKS_Y - 7, 1, layout.height);
    const label = markLabel(mark);
    const width = context.measureText(label).width + 10;
    const left = Math.min(x, layout.width - width);
    const flag = left + width <= taken ? left : x - width + 1;
    if (flag + width > taken || flag < layout.gutter) continue;
    taken = flag - 1;
    context.fillStyle = colour;
    context.fillRect(flag, MARKS_Y - 8, width, 15);
    context.fillStyle = theme.paper;
    context.fillText(label, flag + 5, MARKS_Y);
  }
}

export function visibleMarks(layout: Layout): [Mark, number][] {
  const stop = Math.min(layout.end, layout.scene.now);
  return layout.scene.store.sections.marks
    .filter(({ time }) => time !== null && time >= layout.start && time <= stop)
    .map((mark) => [mark, Math.round(layout.x(mark.time ?? 0))]);
}

function markLabel({ kind, number }: Mark): string {
  return kind === "cell" ? `cell ${number}` : ({ graph: "CUDA graph", off: "recorder off" }[kind] ?? kind);
}

export function markStory(mark: Mark): string {
  const story = {
    cell: `Cell ${mark.number} began.`,
    gap: `${count(mark.number, "operation")} of rank ${mark.rank} were overwritten before they were read.`,
    graph: `Rank ${mark.rank} captured a CUDA graph. Its replays cannot be seen.`,
    off: `Rank ${mark.rank} stopped recording. ${mark.text}`,
  }[mark.kind];
  return story ?? (mark.text ? `${mark.kind}: ${mark.text}` : mark.kind);
}
