/** From a pointer or an arrow key to an operation. */

import { lookUp, type Operation, operationAt } from "../data/operation";
import type { Layout, Row } from "./layout";

/** How far the pointer may be from a bar, so that one narrower than a pixel can be picked. */
const REACH = 6;

export function pick(layout: Layout, x: number, y: number): Operation | null {
  const row = layout.rows.find(({ top, height }) => y >= top && y < top + height);
  if (!row || x < layout.gutter) return null;
  const { history } = row;
  const [earliest, latest] = [layout.time(x - REACH - 2), layout.time(x + REACH)];
  let [best, nearest] = [-1, Infinity];
  for (let index = 0; index < history.length; index++) {
    if (history.end(index) < earliest || history.begin(index) > latest || !layout.shows(history, index)) continue;
    const [left, top, width, height] = layout.box(row, index);
    const across = Math.max(left - x, x - left - width, 0);
    const distance = across + Math.max(top - y, y - top - height, 0);
    if (across <= REACH && distance <= nearest) [best, nearest] = [index, distance];
  }
  const absence = layout.absence(row);
  if (absence && x >= absence.left && x <= absence.left + absence.width && nearest > 0) {
    return lookUp(layout.scene.store, absence.wait.evidence[0], layout.scene.now);
  }
  return operation(layout, row, best);
}

/** The next operation of the selected rank; with none selected, the last one of the first row that has any. */
export function along(layout: Layout, direction: 1 | -1): Operation | null {
  const { selected } = layout.scene;
  for (const row of layout.rows) {
    if (selected && row.rank !== selected.rank) continue;
    const step = selected ? direction : -1;
    let index = selected ? selected.row + step : row.history.length - 1;
    while (index >= 0 && index < row.history.length && !layout.shows(row.history, index)) index += step;
    if (index >= 0 && index < row.history.length) return operation(layout, row, index);
  }
  return null;
}

/** The selected operation's partner in the next row, or else that row's operation nearest in time. */
export function across(layout: Layout, direction: 1 | -1): Operation | null {
  const { selected } = layout.scene;
  if (!selected) return along(layout, direction);
  const from = layout.rows.findIndex((row) => row.rank === selected.rank);
  for (let at = from + direction; layout.rows[at]; at += direction) {
    const { history } = layout.rows[at];
    let [best, nearest] = [-1, Infinity];
    for (let index = 0; index < history.length; index++) {
      const distance = history.matches[index] === selected.match ? -1 : Math.abs(history.begin(index) - selected.begin);
      if (distance < nearest && layout.shows(history, index)) [best, nearest] = [index, distance];
    }
    if (best >= 0) return operation(layout, layout.rows[at], best);
  }
  return null;
}

function operation({ scene }: Layout, row: Row, index: number): Operation | null {
  return index < 0 ? null : operationAt(scene.store, row.rank, index, scene.now);
}
