import type { Reference } from "./columns";
import type { MatchedOperation } from "./matching";
import { type Frame, type Group, NONE, REPLAYED, SCHEDULED, type Signature, STARTED, TIMED } from "./messages";
import type { Store } from "./store";

/** One rank's operation as it was at some time. */
export interface Operation {
  rank: number;
  id: number;
  row: number;
  seq: number;
  match: MatchedOperation;
  group: Group;
  signature: Signature;
  stack: Frame[];
  state: number;
  open: boolean;
  queued: boolean;
  /** It ran in a CUDA graph, so its times are those of the whole replay. */
  replayed: boolean;
  issued: number;
  begin: number;
  end: number;
  /** Milliseconds; NaN when unknown. */
  waited: number;
  transfer: number;
  gpu: number;
}

export function operationAt(store: Store, rank: number, row: number, now: number): Operation {
  const history = store.histories[rank];
  const { columns } = history;
  const open = history.end(row) > now;
  const begin = Math.min(history.begin(row), now);
  const end = Math.min(history.end(row), now);
  const ready = Math.min(Math.max(history.ready(row), begin), end);
  const begun = columns.started[row] <= now || !(columns.flags[row] & TIMED);
  const known = open ? !(store.lacksDumpTime && now >= store.now) : !Number.isNaN(columns.ended[row]);
  return {
    rank,
    row,
    id: columns.id[row],
    seq: columns.seq[row],
    match: history.matches[row],
    group: store.group(columns.group[row]),
    signature: store.signature(columns.signature[row]),
    stack: store.stack(columns.stack[row]),
    state: open && columns.state[row] > STARTED ? (begun ? STARTED : SCHEDULED) : columns.state[row],
    open,
    queued: history.isQueued(row) || columns.started[row] > now,
    replayed: Boolean(columns.flags[row] & REPLAYED),
    issued: columns.issued[row],
    begin,
    end,
    waited: known ? ready - begin : NaN,
    transfer: known && history.ready(row) <= now ? end - ready : NaN,
    gpu: open ? NaN : columns.gpu[row] || NaN,
  };
}

export function lookUp(store: Store, [rank, id]: Reference, now: number): Operation | null {
  const row = store.histories[rank]?.find(id) ?? -1;
  return row < 0 || store.histories[rank].columns.issued[row] > now ? null : operationAt(store, rank, row, now);
}

/** The ranks that take part in an operation, or should. */
export function membersOf(store: Store, { channel }: MatchedOperation): number[] {
  const ranks = channel.pair?.filter((rank) => rank !== NONE && store.histories[rank]);
  return [...new Set(ranks ?? store.ranksOfGroup(channel.group))].sort((a, b) => a - b);
}

/** A rank's call of an operation, or why there is none to show. */
export function callOf(store: Store, match: MatchedOperation, rank: number, now: number): Operation | Absence {
  const history = store.histories[rank];
  const row = history.matches.lastIndexOf(match);
  if (row >= 0) return history.columns.issued[row] > now ? "missing" : operationAt(store, rank, row, now);
  if (store.sections.states.ranks[rank].state === "unrecorded") return "unknown";
  if (match.position === null) return "unknown";
  const wentOn = (other: MatchedOperation) => other.channel === match.channel && other.seq > match.seq;
  const isTooOld = history.length > 0 && history.columns.id[0] > 1 && history.columns.issued[0] > match.firstIssue;
  return isTooOld || history.matches.some(wentOn) ? "unknown" : "missing";
}

/** "unknown": its record is no longer held, or never was. */
export type Absence = "missing" | "unknown";

export function userFrame(stack: Frame[]): Frame | undefined {
  return stack.find((frame) => frame.user) ?? stack[0];
}
