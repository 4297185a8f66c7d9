import { lookUp, userFrame } from "./operation";
import type { Store } from "./store";
import type { Frame, Moment, RankState, Wait } from "./wire";

export type Role = "culprit" | "straggler" | "waiting" | "";

/** Every healthy collective waits for an instant, and showing those would only flicker. */
const NOTICEABLE_MS = 300;

export interface Standing {
  rank: number;
  role: Role;
  state: RankState;
  wait: Wait | undefined;
  frame: Frame | undefined;
}

/** The waits that are open at `now`. In an export, the moment can be somewhat earlier than that. */
export function currentWaits(store: Store, moment: Moment, now: number): Wait[] {
  const healthy = moment.diagnosis.status !== "fault";
  return moment.diagnosis.waits.filter((wait) => {
    if (store.live && healthy && wait.since !== null && now - wait.since < NOTICEABLE_MS) return false;
    return !wait.evidence.length || lookUp(store, wait.evidence[0], now)?.open !== false;
  });
}

export function standings(moment: Moment, waits: Wait[]): Standing[] {
  const all = moment.states.ranks.map(
    (state, rank): Standing => ({
      rank,
      role: "",
      state,
      wait: undefined,
      frame: userFrame(moment.states.stacks[state.stack]),
    }),
  );
  const assign = (ranks: number[], fields: Partial<Standing>) => {
    for (const rank of ranks) if (all[rank]) Object.assign(all[rank], fields);
  };
  const { findings } = moment.diagnosis;
  const faults = findings.filter((finding) => finding.kind !== "straggler");
  // Later assignments win: a rank's oldest wait is the one that holds it, and a culprit may also wait.
  for (const wait of waits.toSorted((a, b) => (b.since ?? 0) - (a.since ?? 0))) {
    assign(wait.ranks, { wait, role: "waiting" });
  }
  for (const finding of findings) assign(finding.culprits, { role: "straggler" });
  for (const finding of faults) assign(finding.waiting, { role: "waiting" });
  for (const finding of faults) assign(finding.culprits, { role: "culprit" });
  return all;
}

export function groupBy<Item>(items: Iterable<Item>, keyOf: (item: Item) => unknown): Item[][] {
  const groups = new Map<unknown, Item[]>();
  for (const item of items) {
    const key = keyOf(item);
    const group = groups.get(key);
    if (group) group.push(item);
    else groups.set(key, [item]);
  }
  return [...groups.values()];
}

/** Ranks that behave alike, with the culprits first. */
export function fold(store: Store, ranks: Standing[]): Standing[][] {
  const likeness = ({ rank, role, state, wait }: Standing) =>
    [role, state.state, state.detail, wait?.op, wait?.seq, store.lanes[rank].habits].join();
  const blamed = (members: Standing[]) => Number(members[0].role === "culprit" || members[0].role === "straggler");
  return groupBy(ranks, likeness).sort((a, b) => blamed(b) - blamed(a));
}
