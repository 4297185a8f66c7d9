import type { Reference } from "../data/columns";
import type { MatchedOperation } from "../data/matching";
import type { Frame, Moment, Wait } from "../data/messages";
import { lookUp, type Operation } from "../data/operation";
import { currentWaits, fold, type RankStatus, rankStatuses } from "../data/rank-status";
import type { Store } from "../data/store";
import { currentTheme, type Theme } from "./theme";

export type Mode = "Timeline" | "Sequence" | "Waits" | "Stacks" | "Variables" | "Gradients";
export const FOLD_ABOVE = 16;

/** What the user has chosen. */
export class Choices {
  mode: Mode = "Timeline";
  selected: Reference | null = null;
  /** Filters; null lets all through. */
  ranks: [first: number, last: number][] | null = null;
  group: number | null = null;
  op: string | null = null;
  folded = true;
  /** The scrubber's time, and how things stood then; null for the end. */
  at: number | null = null;
  moment: Moment | null = null;
  /** The operation that the Sequence tab is centred on; null for a finding's evidence. */
  anchor: MatchedOperation | null = null;
  showsAllWaits = false;
}

export interface Actions {
  choose(changes: Partial<Choices>): void;
  /** Select an operation and bring it into view. */
  reveal(reference: Reference): void;
  /** What opens a frame in its notebook, where that can be done. */
  opener(frame: Frame): (() => void) | undefined;
}

/** What one redraw shows. Each pane is a function of this. */
export interface Scene {
  store: Store;
  choices: Choices;
  actions: Actions;
  theme: Theme;
  now: number;
  moment: Moment;
  waits: Wait[];
  statuses: RankStatus[];
  /** The ranks that pass the filter, alone or folded with those like them. */
  rows: RankStatus[][];
  selected: Operation | null;
}

export function makeScene(store: Store, choices: Choices, actions: Actions): Scene {
  const now = choices.at ?? store.now;
  const final = { ...store.sections, at: store.now };
  const moment = choices.moment ?? (choices.at === null ? final : unknownMoment(final));
  const waits = currentWaits(store, moment, now);
  const all = rankStatuses(moment, waits);
  const shown = all.filter(({ rank }) => passes(choices, rank));
  return {
    store,
    choices,
    actions,
    theme: currentTheme(),
    now,
    moment,
    waits,
    statuses: all,
    rows: choices.folded && shown.length > FOLD_ABOVE ? fold(store, shown) : shown.map((one) => [one]),
    selected: choices.selected && lookUp(store, choices.selected, now),
  };
}

/** Until the source has answered for an earlier time, nothing of the final verdict may stand in for it. */
function unknownMoment(final: Moment): Moment {
  const blank = { state: "unknown", since: null, detail: "", stack: 0, native: 0, locals: {} } as const;
  return {
    ...final,
    states: { ranks: final.states.ranks.map((rank) => ({ ...rank, ...blank })), stacks: [[]] },
    diagnosis: { ...final.diagnosis, status: "inconclusive", findings: [], waits: [], notes: [], notices: [] },
  };
}

export function passes({ ranks }: Choices, rank: number): boolean {
  return ranks?.some(([first, last]) => first <= rank && rank <= last) ?? true;
}

/** How long ago something was, or NaN where the recording cannot say. */
export function elapsed({ store, choices, now }: Scene, since: number | null): number {
  return since === null || (store.lacksDumpTime && choices.at === null) ? NaN : Math.max(0, now - since);
}

export function ranksOf(members: { rank: number }[]): number[] {
  return members.map(({ rank }) => rank);
}

export function isFiltered({ ranks, group, op }: Choices): boolean {
  return ranks !== null || group !== null || op !== null;
}

/** Whether a wait passes the filters. */
export function isChosen({ choices, store }: Scene, wait: Wait): boolean {
  const inGroup = choices.group === null || store.group(choices.group).label.startsWith(wait.group_label);
  const ofRanks = [...wait.ranks, ...wait.waits_for].some((rank) => passes(choices, rank));
  return inGroup && ofRanks && (choices.op ?? wait.op) === wait.op;
}

/** " on tp [2, 3]", in a job where that tells operations apart. */
export function onGroup({ store }: Scene, label: string): string {
  return store.hasSubgroups ? ` on ${label}` : "";
}
