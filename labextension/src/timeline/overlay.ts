/** What is drawn over the bars: names, abnormal states, the selection, and the ranks' labels. */

import { numbered, ROLE_SIGNS, stateName } from "../view/format";
import { onGroup } from "../view/scene";
import { AXIS_HEIGHT, type Layout, type Row } from "./layout";

type Context = CanvasRenderingContext2D;
export const FONT = "11px system-ui, sans-serif";
const LABEL_PITCH = 15;
const NARROWEST_NAMED = 34;
const COUNTERPARTS = new Map([
  ["send", "recv"],
  ["recv", "send"],
]);

export function paintOverlay(context: Context, layout: Layout): void {
  context.save();
  context.beginPath();
  context.rect(layout.gutter, AXIS_HEIGHT, layout.width, layout.height);
  context.clip();
  for (const row of layout.rows) if (row.height >= 13) nameBars(context, layout, row);
  paintAbnormalStates(context, layout);
  markAbsences(context, layout);
  outlinePartners(context, layout);
  context.restore();
  labelRows(context, layout);
}

function nameBars(context: Context, layout: Layout, row: Row): void {
  const { store, theme, now } = layout.scene;
  const { history } = row;
  const shortest = NARROWEST_NAMED / layout.scale;
  const namedUntil: number[] = [];
  for (let index = 0; index < history.length; index++) {
    const visible = Math.min(history.end(index), now, layout.end) - Math.max(history.begin(index), layout.start);
    if (visible < shortest || !layout.shows(history, index)) continue;
    const [left, y, width, height] = layout.box(row, index);
    const x = Math.max(left, layout.gutter) + 5;
    if (x < namedUntil[Math.round(y)]) continue; // More overlap than there are tracks.
    namedUntil[Math.round(y)] = left + width;
    const seq = history.columns.seq[index];
    const name = numbered(store.signature(history.columns.signature[index]).op, seq);
    const inFull = name + onGroup(layout.scene, store.group(history.columns.group[index]).label);
    const text = [inFull, name, `#${seq}`].find((option) => context.measureText(option).width < left + width - x - 3);
    if (!text) continue;
    // Keep the name wholly on the hatched part or wholly on the solid one.
    const length = context.measureText(text).width;
    const split = Math.max(layout.x(history.ready(index)), x - 5);
    const solid = split < x + length && split + length + 8 < left + width;
    context.fillStyle = solid ? "#fff" : theme.text;
    context.fillText(text, solid ? split + 5 : x, y + height / 2 + 0.5);
  }
}

function paintAbnormalStates(context: Context, layout: Layout): void {
  const { store, theme, now } = layout.scene;
  const rows = new Map(layout.rows.map((row) => [row.rank, row]));
  context.fillStyle = theme.fault;
  for (const { rank, state, start, end } of store.sections.intervals) {
    const row = rows.get(rank);
    const left = Math.max(layout.x(start), layout.gutter);
    const width = Math.min(layout.x(Math.min(end ?? now, now)), layout.width) - left;
    if (!row || width <= 0) continue;
    const thickness = Math.min(2, row.height);
    context.fillRect(left, row.top + row.height - thickness, width, thickness);
    if (!row.padding || width < 160) continue;
    context.textAlign = "right";
    context.fillText(stateName(state), left + width - 5, row.top + row.height / 2);
    context.textAlign = "left";
  }
}

/** A dashed outline where a culprit should have an operation that others wait in. */
function markAbsences(context: Context, layout: Layout): void {
  const { theme, moment } = layout.scene;
  context.strokeStyle = context.fillStyle = theme.fault;
  context.setLineDash([4, 3]);
  for (const row of layout.rows) {
    const absence = layout.absence(row);
    if (!absence) continue;
    const { wait, left, width } = absence;
    context.strokeRect(left + 0.5, row.top + row.padding + 0.5, width - 1, row.height - 2 * row.padding - 2);
    const unrecorded = moment.states.ranks[row.rank].state === "unrecorded";
    const text = unrecorded
      ? "no record"
      : `has not called ${numbered(COUNTERPARTS.get(wait.op) ?? wait.op, wait.seq)}${onGroup(layout.scene, wait.group_label)}`;
    const fits = context.measureText(text).width + 10 < width;
    if (fits) context.fillText(text, Math.max(left, layout.gutter) + 5, row.top + row.height / 2);
  }
  context.setLineDash([]);
}

function outlinePartners(context: Context, layout: Layout): void {
  const { selected, theme } = layout.scene;
  if (!selected) return;
  context.strokeStyle = context.fillStyle = theme.text;
  for (const row of layout.rows) {
    const index = row.history.matches.lastIndexOf(selected.match);
    if (index < 0 || !layout.shows(row.history, index)) continue;
    const [x, y, width, height] = layout.box(row, index);
    context.lineWidth = row.rank === selected.rank ? 2.5 : 1.25;
    if (height > 4) context.strokeRect(x - 0.5, y, width + 1, height);
    else for (const edge of [x - 1, x + width - 1]) context.fillRect(edge, y, 2, height);
  }
  context.lineWidth = 1;
}

function labelRows(context: Context, layout: Layout): void {
  const { theme } = layout.scene;
  const blamed = layout.rows.filter((row) => row.role === "culprit" && row.padding);
  let free = 0;
  for (const row of layout.rows) {
    const y = Math.max(row.top + row.height / 2, AXIS_HEIGHT + 7);
    const crowds = (other: Row) => Math.abs(other.top + other.height / 2 - y) < LABEL_PITCH;
    if (!row.padding && (y < free || y > layout.height - 6 || blamed.some(crowds))) continue;
    free = y + (row.height < 8 ? 2 : 1) * LABEL_PITCH;
    const colour = row.role === "culprit" ? theme.fault : row.role ? theme.wait : theme.faint;
    context.fillStyle = colour;
    context.fillText(ROLE_SIGNS[row.role], 10, y);
    context.fillStyle = row.role === "culprit" ? colour : theme.text;
    context.fillText(row.label, 25, y, layout.gutter - 29);
  }
}
