import { type Group, NONE, type Signature } from "./wire";

/** One operation as all its ranks take part in it. */
export interface Meeting {
  key: number | string;
  group: number;
  seq: number;
  /** Sender and receiver; null for a collective, whose ranks are its group's. */
  pair: number[] | null;
  expected: number;
  arrived: number;
  firstIssue: number;
  lastArrival: number;
  /** How many lanes still hold it. */
  held: number;
}

export interface Call {
  rank: number;
  id: number;
  seq: number;
  groupIndex: number;
  group: Group;
  signature: Signature;
}

const SEQ_RANGE = 2 ** 36;

export class Meetings {
  readonly all = new Map<number | string, Meeting>();

  join(call: Call): Meeting {
    const pair = pairOf(call);
    const key = keyOf(call, pair);
    let meeting = this.all.get(key);
    if (!meeting) {
      meeting = {
        key,
        group: call.groupIndex,
        seq: call.seq,
        pair: pair?.filter((rank) => rank !== NONE) ?? null,
        // Where a group's ranks are unknown, nothing shows that all have come.
        expected: call.seq ? (pair ?? call.group.ranks).length || Infinity : 1,
        arrived: 0,
        firstIssue: Infinity,
        lastArrival: -Infinity,
        held: 0,
      };
      this.all.set(key, meeting);
    }
    meeting.held++;
    return meeting;
  }

  leave(meeting: Meeting): void {
    if (--meeting.held === 0) this.all.delete(meeting.key);
  }
}

function pairOf({ rank, signature }: Call): number[] | null {
  if (signature.op === "send") return [rank, signature.peer];
  return signature.op === "recv" ? [signature.peer, rank] : null;
}

function keyOf(call: Call, pair: number[] | null): number | string {
  if (!call.seq) return `${call.rank}:${call.id}`; // Without a number it has no known partners.
  if (pair) return `${call.groupIndex}:${pair}:${call.signature.tag}:${call.seq}`;
  return call.groupIndex * SEQ_RANGE + call.seq;
}
