import { groupBy } from "../data/group-by";
import { differingRanks } from "../data/majority";
import { type Absence, callOf, membersOf, type Operation, userFrame } from "../data/operation";
import { button, type Child, h } from "../view/dom";
import { argumentsOf, count, duration, instant, numbered, ROLE_SIGNS, ranges } from "../view/format";
import { ranksOf, type Scene } from "../view/scene";
import { placeOf, stackOf } from "./frames";

const UNFOLDED_UP_TO = 8;
const MAX_ROWS = 24;
const REPLAY_NOTE =
  "It is in a CUDA graph. The times are those of the whole replay, and the stack goes from its capture to its replay.";
const STATE_NAMES = ["scheduled", "started", "completed", "failed", "aborted", "end unknown"];
const HEADINGS = ["Rank", "State", "Call", "Line", "Issued", "Waited", "Transfer", "GPU"];

interface Part {
  rank: number;
  operation: Operation | Absence;
}

/** The selected operation, beside the same one on the other ranks. */
export function details(scene: Scene): Child {
  const { selected, actions, choices } = scene;
  if (!selected || !["Timeline", "Sequence"].includes(choices.mode)) return null;
  const { signature, seq, group, rank, stack } = selected;
  const close = () => actions.choose({ selected: null });
  return h(
    "section.details",
    { "aria-label": "Selected operation" },
    h(
      "header",
      {},
      h("b", {}, numbered(signature.op, seq)),
      h("span.faint", {}, `on ${group.label}${group.backend ? ` · ${group.backend}` : ""}`),
      button("✕", close, { "aria-label": "Close", "data-quiet": true }),
    ),
    h("div.scroll", {}, table(scene, selected)),
    selected.replayed && h("div.faint", {}, REPLAY_NOTE),
    h("div.faint", {}, stack.length ? `Call stack on rank ${rank}` : "No call stack was recorded."),
    stackOf(scene, stack),
  );
}

export function stateOf({ state, queued }: Operation): string {
  return queued ? "queued" : STATE_NAMES[state];
}

function table(scene: Scene, selected: Operation): Child {
  const { store, now } = scene;
  const ranks = selected.match.position === null ? [selected.rank] : membersOf(store, selected.match);
  const parts = ranks.map((rank) => ({ rank, operation: callOf(store, selected.match, rank, now) }));
  const odd = differingRanks(parts.map(({ operation }) => operation));
  const groupKey = ({ rank, operation }: Part) => {
    if (parts.length <= UNFOLDED_UP_TO || rank === selected.rank) return rank;
    if (typeof operation === "string") return operation;
    const { signature, stack } = store.histories[rank].columns;
    return [operation.state, signature[operation.row], stack[operation.row]].join();
  };
  const rows = groupBy(parts, groupKey);
  return h(
    "table",
    {},
    h(
      "tr",
      {},
      HEADINGS.map((heading) => h("th", {}, heading)),
    ),
    rows.slice(0, MAX_ROWS).map((members) => row(scene, members, odd)),
    rows.length > MAX_ROWS &&
      h("tr", {}, h("td.faint", { colspan: 8 }, `and ${count(rows.slice(MAX_ROWS).flat().length, "more rank")}`)),
  );
}

function row(scene: Scene, members: Part[], odd: Set<number>): Child {
  const [{ rank, operation }] = members;
  const blamed = members.every((member) => scene.statuses[member.rank].role === "culprit");
  const label = `${ranges(ranksOf(members), 3)}${blamed ? ` ${ROLE_SIGNS.culprit}` : ""}`;
  if (typeof operation === "string") return absentRow(scene, label, members, operation);
  const frame = userFrame(operation.stack);
  const select = () => scene.actions.choose({ selected: [rank, operation.id] });
  const spread = (field: "issued" | "waited" | "transfer" | "gpu", format: (ms: number) => string) => {
    const values = members.map((member) => (member.operation as Operation)[field]).sort((a, b) => a - b);
    return h(
      "td.number",
      {},
      [...new Set([values[0], values[values.length - 1]].map((ms) => format(ms)))].join(" to "),
    );
  };
  return h(
    "tr",
    { "aria-selected": `${rank === scene.selected?.rank}`, "data-odd": odd.has(rank) },
    h("td", {}, h("button.link", { onclick: select, title: "Show this rank's stack" }, label)),
    h("td", {}, stateOf(operation)),
    h("td.mono", {}, `${odd.has(rank) ? "≠ " : ""}${operation.signature.op}(${argumentsOf(operation.signature)})`),
    h("td", {}, frame && placeOf(scene, frame)),
    spread("issued", instant),
    spread("waited", duration),
    spread("transfer", duration),
    spread("gpu", duration),
  );
}

function absentRow(scene: Scene, label: string, members: Part[], absence: Absence): Child {
  const frame = absence === "missing" && members.length === 1 && scene.statuses[members[0].rank].frame;
  return h(
    "tr",
    { "data-odd": absence === "missing" },
    h("td", {}, label),
    h("td", {}, absence === "missing" ? "not called" : "no record"),
    h("td", { colspan: 6 }, frame && ["is at ", placeOf(scene, frame), " ", h("code", {}, frame.source)]),
  );
}
