/** One group's operations lined up by number, ranks against operations, to be read like a diff. */

import { FAMILIES, familyOf } from "../data/families";
import { oddOnes } from "../data/likeness";
import type { Meeting } from "../data/meetings";
import { type Absence, lookUp, membersOf, type Operation, partOf } from "../data/operation";
import { groupBy } from "../data/standing";
import { ABORTED, FAILED } from "../data/wire";
import { button, type Child, h } from "../view/dom";
import { FOLD_ABOVE, passes, ranksOf, type Scene } from "../view/scene";
import { argumentsOf, count, numbered, ROLE_SIGNS, rankList } from "../view/words";
import { stateOf } from "./details";

const COLUMN_WIDTH = 104;
const LABEL_WIDTH = 130;
const MAX_ROWS = 40;

interface Cell {
  part: Operation | Absence | undefined;
  odd: boolean;
}

export function sequence(scene: Scene, width: number): Child {
  const { store, choices, actions } = scene;
  const group = groupToShow(scene);
  const meetings = group === undefined ? [] : meetingsOf(scene, group);
  if (group === undefined || !meetings.length) return h("div.empty", {}, "No operations to show.");
  const size = Math.max(2, Math.floor((width - LABEL_WIDTH) / COLUMN_WIDTH));
  const anchor = choices.anchor ?? evidence(scene)?.meeting.key;
  const centre = meetings.findIndex(({ key }) => key === anchor);
  const end = Math.min(meetings.length, Math.max(size, centre < 0 ? Infinity : centre + Math.ceil(size / 2)));
  const start = Math.max(0, end - size);
  const page = (label: string, to: number, disabled: boolean) => {
    const target = meetings[Math.max(0, to + Math.floor(size / 2))];
    return button(label, () => actions.choose({ group, anchor: target?.key ?? "latest" }), { disabled });
  };
  return h(
    "div.sequence",
    {},
    h(
      "header",
      {},
      h("b", {}, store.group(group).label),
      h("span.faint", {}, `${start + 1} to ${end} of ${count(meetings.length, "operation")}`),
      h("div.tools", {}, page("← Earlier", start - size, start === 0), page("Later →", end, end === meetings.length)),
    ),
    h("div.scroll", {}, table(scene, meetings.slice(start, end))),
  );
}

function evidence({ store, moment, waits, now }: Scene): Operation | null {
  const reference = [...moment.diagnosis.findings, ...waits].find((item) => item.evidence.length)?.evidence[0];
  return reference ? lookUp(store, reference, now) : null;
}

/** The filter's group, or else the most telling one. */
function groupToShow(scene: Scene): number | undefined {
  const latest = scene.store.lanes.find((lane) => lane.length)?.meetings.at(-1);
  return scene.choices.group ?? ((scene.selected ?? evidence(scene))?.meeting ?? latest)?.group;
}

function meetingsOf({ store, choices, now }: Scene, group: number): Meeting[] {
  const found = new Set<Meeting>();
  const { ranks } = store.group(group);
  for (const rank of ranks.length ? ranks : store.lanes.keys()) {
    const lane = store.lanes[rank];
    if (!lane || !passes(choices, rank)) continue;
    for (let row = 0; row < lane.length; row++) {
      if (lane.columns.group[row] !== group || lane.meetings[row].firstIssue > now) continue;
      if (!choices.op || store.signature(lane.columns.signature[row]).op === choices.op) found.add(lane.meetings[row]);
    }
  }
  return [...found].sort((a, b) => a.firstIssue - b.firstIssue || a.seq - b.seq);
}

function table(scene: Scene, meetings: Meeting[]): Child {
  const columns = meetings.map((meeting) => column(scene, meeting));
  const ranks = [...new Set(columns.flatMap((cells) => [...cells.keys()]))].sort((a, b) => a - b);
  const lines = ranks
    .filter((rank) => passes(scene.choices, rank))
    .map((rank) => ({ rank, cells: columns.map((cells) => cells.get(rank) ?? { part: undefined, odd: false }) }));
  const likeness = ({ rank, cells }: (typeof lines)[number]) =>
    lines.length > FOLD_ABOVE ? `${scene.standings[rank].role}${cells.map(look)}` : rank;
  const rows = groupBy(lines, likeness);
  const heading = ({ pair, seq }: Meeting) => h("th", {}, `${pair ? `${pair.join("→")} ` : ""}#${seq}`);
  return h(
    "table",
    {},
    h("tr", {}, h("th", { style: `width: ${LABEL_WIDTH - 24}px` }), meetings.map(heading)),
    rows.slice(0, MAX_ROWS).map((members) => {
      const { role } = scene.standings[members[0].rank];
      const label = [h("span.sign", { "data-role": role }, ROLE_SIGNS[role]), rankList(ranksOf(members), 2)];
      return h(
        "tr",
        {},
        h("th", { scope: "row" }, label),
        members[0].cells.map((one) => h("td", {}, cell(scene, one))),
      );
    }),
    rows.length > MAX_ROWS && h("caption.faint", {}, "Filter by rank to see the rest."),
  );
}

function column({ store, now }: Scene, meeting: Meeting): Map<number, Cell> {
  const ranks = membersOf(store, meeting);
  const parts = ranks.map((rank) => partOf(store, meeting, rank, now));
  const odd = oddOnes(parts);
  return new Map(ranks.map((rank, index) => [rank, { part: parts[index], odd: odd.has(rank) }]));
}

function look({ part, odd }: Cell): string | undefined {
  if (typeof part !== "object") return part;
  if (odd) return "odd";
  if (part.state === FAILED || part.state === ABORTED) return "broken";
  return part.open ? "waiting" : "done";
}

function cell({ actions, selected }: Scene, one: Cell): Child {
  const { part } = one;
  if (!part) return null;
  if (typeof part === "string")
    return h("div.cell", { "data-look": part }, part === "missing" ? "✕ not called" : "no record");
  const { signature, seq, rank, id } = part;
  const call = argumentsOf(signature);
  return h(
    "button.cell",
    {
      "data-look": look(one),
      "aria-pressed": `${selected?.meeting === part.meeting}`,
      style: `--colour: ${FAMILIES[familyOf(signature.op)].colour}`,
      title: `${numbered(signature.op, seq)}(${call}): ${stateOf(part)}`,
      onclick: () => actions.choose({ selected: [rank, id] }),
    },
    h("span", {}, `${one.odd ? "≠ " : part.open ? `${ROLE_SIGNS.waiting} ` : ""}${signature.op}`),
    h("small", {}, call.replace(/float(\d+)/g, "f$1")),
  );
}
