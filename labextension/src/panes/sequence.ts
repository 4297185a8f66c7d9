/** One group's operations lined up by number, ranks against operations, to be read like a diff. */

import { FAMILIES, familyOf } from "../data/families";
import { groupBy } from "../data/group-by";
import { differingRanks } from "../data/majority";
import type { MatchedOperation } from "../data/matching";
import { ABORTED, FAILED } from "../data/messages";
import { type Absence, callOf, lookUp, membersOf, type Operation } from "../data/operation";
import { button, type Child, h } from "../view/dom";
import { argumentsOf, count, NOTHING_PASSES, numbered, ROLE_SIGNS, rankList } from "../view/format";
import { FOLD_ABOVE, isFiltered, passes, ranksOf, type Scene } from "../view/scene";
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
  const matches = group === undefined ? [] : matchesOf(scene, group);
  if (group === undefined || !matches.length)
    return h("div.empty", {}, isFiltered(choices) ? NOTHING_PASSES : "There are no operations yet.");
  const size = Math.max(2, Math.floor((width - LABEL_WIDTH) / COLUMN_WIDTH) - Number(store.hasSubgroups));
  const anchor = choices.anchor ?? evidence(scene)?.match;
  const centre = anchor ? matches.indexOf(anchor) : -1;
  const end = Math.min(matches.length, Math.max(size, centre < 0 ? Infinity : centre + Math.ceil(size / 2)));
  const start = Math.max(0, end - size);
  const page = (label: string, to: number, disabled: boolean) => {
    const target = matches[Math.max(0, to + Math.floor(size / 2))];
    return button(label, () => actions.choose({ anchor: target ?? matches[matches.length - 1] }), { disabled });
  };
  return h(
    "div.sequence",
    {},
    h(
      "header",
      {},
      h("b", {}, store.group(group).label),
      h("span.faint", {}, `${start + 1} to ${end} of ${count(matches.length, "operation")}`),
      h("div.tools", {}, page("← Earlier", start - size, start === 0), page("Later →", end, end === matches.length)),
    ),
    h("div.scroll", {}, table(scene, matches.slice(start, end))),
  );
}

function evidence({ store, moment, waits, now }: Scene): Operation | null {
  const reference = [...moment.diagnosis.findings, ...waits].find((item) => item.evidence.length)?.evidence[0];
  return reference ? lookUp(store, reference, now) : null;
}

/** The filter's group, or else the one that the findings are about. */
function groupToShow(scene: Scene): number | undefined {
  const latest = scene.store.histories.find((history) => history.length)?.matches.at(-1);
  const { group, anchor } = scene.choices;
  return group ?? (anchor ?? (scene.selected ?? evidence(scene))?.match ?? latest)?.group;
}

function matchesOf({ store, choices, now }: Scene, group: number): MatchedOperation[] {
  const found = new Set<MatchedOperation>();
  const { ranks } = store.group(group);
  for (const rank of ranks.length ? ranks : store.histories.keys()) {
    const history = store.histories[rank];
    if (!history || !passes(choices, rank)) continue;
    for (let row = 0; row < history.length; row++) {
      if (history.columns.group[row] !== group || history.matches[row].firstIssue > now) continue;
      if (!choices.op || store.signature(history.columns.signature[row]).op === choices.op)
        found.add(history.matches[row]);
    }
  }
  return [...found].sort((a, b) => a.firstIssue - b.firstIssue || a.seq - b.seq);
}

function table(scene: Scene, matches: MatchedOperation[]): Child {
  const columns = matches.map((match) => column(scene, match));
  const ranks = [...new Set(columns.flatMap((cells) => [...cells.keys()]))].sort((a, b) => a - b);
  const lines = ranks
    .filter((rank) => passes(scene.choices, rank))
    .map((rank) => ({ rank, cells: columns.map((cells) => cells.get(rank) ?? { part: undefined, odd: false }) }));
  const groupKey = ({ rank, cells }: (typeof lines)[number]) =>
    lines.length > FOLD_ABOVE ? `${scene.statuses[rank].role}${cells.map(look)}` : rank;
  const rows = groupBy(lines, groupKey);
  const heading = ({ channel: { pair }, seq }: MatchedOperation) =>
    h("th", {}, `${pair ? `${pair.join("→")} ` : ""}#${seq}`);
  return h(
    "table",
    {},
    h("tr", {}, h("th", { style: `width: ${LABEL_WIDTH - 24}px` }), matches.map(heading)),
    rows.slice(0, MAX_ROWS).map((members) => {
      const { role } = scene.statuses[members[0].rank];
      const label = [h("span.sign", { "data-role": role }, ROLE_SIGNS[role]), rankList(ranksOf(members), 2)];
      return h(
        "tr",
        {},
        h("th", { scope: "row" }, label),
        members[0].cells.map((one) => h("td", {}, cell(scene, one))),
        scene.store.hasSubgroups && h("td.faint", {}, elsewhere(scene, members[0].rank, matches[0].group)),
      );
    }),
    rows.length > MAX_ROWS && h("caption.faint", {}, "Filter by rank to see the rest."),
  );
}

/** A rank that is not in this group's operation may be in another's, and that is how groups deadlock. */
function elsewhere({ statuses, store }: Scene, rank: number, group: number): Child {
  const { wait } = statuses[rank];
  if (!wait || store.group(group).label.startsWith(wait.group_label)) return null;
  return `waits in ${numbered(wait.op, wait.seq)} on ${wait.group_label}`;
}

function column({ store, now, waits, statuses }: Scene, match: MatchedOperation): Map<number, Cell> {
  const ranks = membersOf(store, match);
  // Gloo's dumps name no members, so a rank that has never used the group is known only by being waited for.
  const wait = waits.find(({ evidence }) => lookUp(store, evidence[0], now)?.match === match);
  const absent = wait?.waits_for.filter((rank) => !ranks.includes(rank)) ?? [];
  ranks.push(...absent);
  const isMissing = (rank: number) => wait?.waits_for.includes(rank) && statuses[rank].state.state !== "unrecorded";
  const parts = ranks.map((rank) => {
    const part = callOf(store, match, rank, now);
    return part === "unknown" && isMissing(rank) ? "missing" : part;
  });
  const odd = differingRanks(parts);
  return new Map(ranks.map((rank, index) => [rank, { part: parts[index], odd: odd.has(rank) }]));
}

function look({ part, odd }: Cell): string | undefined {
  if (typeof part !== "object") return part;
  if (odd) return "odd";
  if (part.state === FAILED || part.state === ABORTED) return "broken";
  if (!part.open) return "done";
  return part.queued ? "queued" : "waiting";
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
      "aria-pressed": `${selected?.match === part.match}`,
      style: `--colour: ${FAMILIES[familyOf(signature.op)].colour}`,
      title: `${numbered(signature.op, seq)}(${call}): ${stateOf(part)}`,
      onclick: () => actions.choose({ selected: [rank, id] }),
    },
    h("span", {}, `${one.odd ? "≠ " : part.open ? `${ROLE_SIGNS.waiting} ` : ""}${signature.op}`),
    h("small", {}, part.open && part.queued ? "queued" : call.replace(/float(\d+)/g, "f$1")),
  );
}
