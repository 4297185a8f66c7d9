import type { Meeting } from "./meetings";
import type { Store } from "./store";
import { type Frame, type Group, type Reference, SCHEDULED, type Signature, STARTED, TIMED } from "./wire";

/** One rank's operation as it stood at some time, in the form that text is made from. */
export interface Operation {
  rank: number;
  id: number;
  row: number;
  seq: number;
  meeting: Meeting;
  group: Group;
  signature: Signature;
  stack: Frame[];
  state: number;
  open: boolean;
  queued: boolean;
  issued: number;
  begin: number;
  end: number;
  /** Milliseconds; NaN when unknown. */
  waited: number;
  transfer: number;
  gpu: number;
}

export function operationAt(store: Store, rank: number, row: number, now: number): Operation {
  const lane = store.lanes[rank];
  const { columns } = lane;
  const open = lane.end(row) > now;
  const begin = Math.min(lane.begin(row), now);
  const end = Math.min(lane.end(row), now);
  const ready = Math.min(Math.max(lane.ready(row), begin), end);
  const begun = columns.started[row] <= now || !(columns.flags[row] & TIMED);
  const known = open ? !(store.timeless && now >= store.now) : !Number.isNaN(columns.ended[row]);
  return {
    rank,
    row,
    id: columns.id[row],
    seq: columns.seq[row],
    meeting: lane.meetings[row],
    group: store.group(columns.group[row]),
    signature: store.signature(columns.signature[row]),
    stack: store.stack(columns.stack[row]),
    state: open && columns.state[row] > STARTED ? (begun ? STARTED : SCHEDULED) : columns.state[row],
    open,
    queued: lane.isQueued(row) || columns.started[row] > now,
    issued: columns.issued[row],
    begin,
    end,
    waited: known ? ready - begin : NaN,
    transfer: known && lane.ready(row) <= now ? end - ready : NaN,
    gpu: open ? NaN : columns.gpu[row] || NaN,
  };
}

export function lookUp(store: Store, [rank, id]: Reference, now: number): Operation | null {
  const row = store.lanes[rank]?.find(id) ?? -1;
  return row < 0 || store.lanes[rank].columns.issued[row] > now ? null : operationAt(store, rank, row, now);
}

export function membersOf(store: Store, meeting: Meeting): number[] {
  const ranks = meeting.pair ?? store.group(meeting.group).ranks;
  // Gloo's dumps do not list a group's ranks.
  const all = ranks.length ? ranks : [...store.lanes.keys()].filter((r) => store.lanes[r].meetings.includes(meeting));
  return all.filter((rank) => rank < store.lanes.length).sort((a, b) => a - b);
}

/** A rank's part in a meeting, or why there is none to show. */
export function partOf(store: Store, meeting: Meeting, rank: number, now: number): Operation | Absence {
  const lane = store.lanes[rank];
  const row = lane.meetings.lastIndexOf(meeting);
  if (row >= 0) return lane.columns.issued[row] > now ? "missing" : operationAt(store, rank, row, now);
  if (store.sections.states.ranks[rank].state === "unrecorded") return "unknown";
  const wentOn = (other: Meeting) =>
    other.group === meeting.group && other.seq > meeting.seq && `${other.pair}` === `${meeting.pair}`;
  const beforeWindow = lane.length > 0 && lane.columns.id[0] > 1 && lane.columns.issued[0] > meeting.firstIssue;
  return beforeWindow || lane.meetings.some(wentOn) ? "unknown" : "missing";
}

/** "unknown": its record is no longer held, or never was. */
export type Absence = "missing" | "unknown";

export function userFrame(stack: Frame[]): Frame | undefined {
  return stack.find((frame) => frame.user) ?? stack[0];
}
