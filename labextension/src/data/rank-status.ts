import { groupBy } from "./group-by";
import type { Frame, Moment, RankInfo, Wait } from "./messages";
import { lookUp, userFrame } from "./operation";
import type { Store } from "./store";

export type Role = "culprit" | "straggler" | "warning" | "waiting" | "";

/** Every healthy collective waits for an instant, and showing those would only flicker. */
const NOTICEABLE_MS = 300;

/** What the view shows of one rank at one time. */
export interface RankStatus {
  rank: number;
  role: Role;
  state: RankInfo;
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

export function rankStatuses(moment: Moment, waits: Wait[]): RankStatus[] {
  const all = moment.states.ranks.map(
    (state, rank): RankStatus => ({
      rank,
      role: "",
      state,
      wait: undefined,
      frame: userFrame(moment.states.stacks[state.stack]),
    }),
  );
  const assign = (ranks: number[], fields: Partial<RankStatus>) => {
    for (const rank of ranks) if (all[rank]) Object.assign(all[rank], fields);
  };
  const { findings } = moment.diagnosis;
  const faults = findings.filter((finding) => finding.severity === "fault");
  // Later assignments win: a rank's oldest wait is the one that holds it, and a culprit may also wait.
  for (const wait of waits.toSorted((a, b) => (b.since ?? 0) - (a.since ?? 0))) {
    assign(wait.ranks, { wait, role: "waiting" });
  }
  for (const { culprits, kind } of findings) assign(culprits, { role: kind === "straggler" ? kind : "warning" });
  for (const finding of faults) assign(finding.waiting, { role: "waiting" });
  for (const finding of faults) assign(finding.culprits, { role: "culprit" });
  return all;
}

/** Groups the ranks that are in the same state and call from the same lines. Culprits come first. */
export function fold(store: Store, ranks: RankStatus[]): RankStatus[][] {
  const groupKey = ({ rank, role, state, wait }: RankStatus) =>
    [role, state.state, state.detail, wait?.op, wait?.seq, store.histories[rank].callSitesHash].join();
  const blamed = (members: RankStatus[]) => Number(!["", "waiting"].includes(members[0].role));
  return groupBy(ranks, groupKey).sort((a, b) => blamed(b) - blamed(a));
}
