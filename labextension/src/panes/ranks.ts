import { NONE } from "../data/messages";
import { fold, type RankStatus } from "../data/rank-status";
import { type Child, h } from "../view/dom";
import { capitalised, count, duration, numbered, ROLE_SIGNS, rankList, size, stateName } from "../view/format";
import { elapsed, FOLD_ABOVE, onGroup, ranksOf, type Scene } from "../view/scene";

const LATE_HEARTBEAT_S = 1;

/** A card for each rank, or for each fold of a large job. */
export function rankCards(scene: Scene): Child {
  const folds = scene.rows.length > FOLD_ABOVE ? fold(scene.store, scene.rows.flat()) : scene.rows;
  const hidden = folds.slice(FOLD_ABOVE).flat().length;
  return [
    folds.slice(0, FOLD_ABOVE).map((members) => card(scene, members)),
    hidden > 0 && h("div.card.faint", {}, `and ${count(hidden, "more rank")}`),
  ];
}

export function roleTag({ role }: RankStatus): Child {
  return role && h("span.role", { "data-role": role }, `${ROLE_SIGNS[role]} ${role}`);
}

export function activityOf(scene: Scene, { rank, state, wait }: RankStatus): string {
  const waiting = wait && ["running", "unknown"].includes(state.state);
  const time = elapsed(scene, waiting ? wait.since : state.since);
  const timed = !Number.isNaN(time) && (waiting || ["gil", "stopped", "unreachable"].includes(state.state));
  const what = waiting
    ? `waiting in ${numbered(wait.op, wait.seq)}`
    : (state.state === "unknown" && lastCall(scene, rank)) || stateName(state.state);
  if (what === stateName("unknown") && state.detail) return state.detail;
  const where = waiting ? onGroup(scene, wait.group_label) : "";
  return `${what}${timed ? ` for ${duration(time)}` : ""}${where}${state.detail ? `: ${state.detail}` : ""}`;
}

/** All that a PyTorch dump says of a rank that is not waiting. */
function lastCall({ store, now }: Scene, rank: number): string | false {
  const { columns, length } = store.histories[rank];
  const row = columns.issued.subarray(0, length).findLastIndex((time) => time <= now);
  return row >= 0 && `last called ${numbered(store.signature(columns.signature[row]).op, columns.seq[row])}`;
}

function card(scene: Scene, members: RankStatus[]): Child {
  const [first] = members;
  const { host, pid, library, device } = scene.store.sections.processes[first.rank];
  const ranks = ranksOf(members);
  const status = activityOf(scene, first);
  const about = [capitalised(rankList(ranks, 40)), status, host, pid && `pid ${pid}`, device, library];
  return h(
    "div.card",
    { role: "listitem", "data-role": first.role, title: about.filter(Boolean).join("\n") },
    h(
      "div.card-head",
      {},
      h("b", {}, ranks.length > 1 ? count(ranks.length, "rank") : `Rank ${first.rank}`),
      roleTag(first),
      heartbeat(scene, ranks),
    ),
    ranks.length > 1 && h("div.line.faint", {}, rankList(ranks, 3)),
    h("div.line", {}, status),
    gpu(scene, ranks),
  );
}

function heartbeat({ store, choices }: Scene, ranks: number[]): Child {
  const ages = ranks.map((rank) => store.heartbeats[rank]).filter((age) => !Number.isNaN(age));
  if (!ages.length || choices.at !== null) return null;
  const age = ages.reduce((a, b) => Math.max(a, b));
  return h(
    "span.heartbeat",
    { title: "Age of its last heartbeat", "data-late": age > LATE_HEARTBEAT_S },
    `${age > LATE_HEARTBEAT_S ? "♡" : "♥"} ${age < 100 ? age.toFixed(1) : age.toFixed(0)} s`,
  );
}

/** A fold shows its fullest GPU. */
function gpu({ moment }: Scene, ranks: number[]): Child {
  const [memory, total, use] = ranks.map((rank) => moment.gpus[rank]).reduce((a, b) => (b[0] > a[0] ? b : a));
  if (!memory && !total) return null;
  const text = `GPU ${size(memory)}${total ? ` / ${size(total)}` : ""}`.replace(" GiB /", " /");
  return h(
    "div.gpu",
    { title: "GPU memory, and how busy the GPU is" },
    total > 0 && h("i", { style: `--share: ${Math.min(1, memory / total)}` }),
    use === NONE ? text : `${text} · ${use}%`,
  );
}
