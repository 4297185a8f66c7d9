/** Builds the updates that the feed would send. */

import { COLUMN_NAMES } from "../src/data/columns";
import {
  COLUMNS,
  COMPLETED,
  type Diagnosis,
  NONE,
  type RankInfo,
  type Signature,
  type Update,
  type Wait,
} from "../src/data/messages";

export interface Call {
  rank: number;
  id: number;
  group?: number;
  seq?: number;
  op?: string;
  peer?: number;
  tag?: number;
  flags?: number;
  state?: number;
  issued?: number;
  ended?: number;
}

export interface Job {
  groups: { name: string; ranks: number[] }[];
  operations: Call[];
  diagnosis?: Partial<Diagnosis>;
  now?: number;
  limit?: number;
}

function signature({ op = "all_reduce", peer = NONE, tag = 0 }: Call): Signature {
  const tensors = { input_shapes: [], output_shapes: [], input_dtypes: [], output_dtypes: [] };
  const lists = { input_splits: [], output_splits: [], members: [] };
  return { op, peer, tag, reduce_op: "", root: NONE, agreement: 0, ...tensors, ...lists };
}

/** The groups are the first entries, and then each call has a signature of its own. */
export function updateOf({ groups, operations, diagnosis, now = 100, limit = 1000 }: Job): Update {
  const size = 1 + Math.max(...operations.map(({ rank }) => rank), ...groups.flatMap(({ ranks }) => ranks));
  const defaults = {
    group: 0,
    seq: 1,
    state: COMPLETED,
    flags: 0,
    issued: 1,
    started: NaN,
    ended: 2,
    gpu: 0,
    stack: NONE,
  };
  const rows = operations.map((call, index) => ({ ...defaults, ...call, signature: groups.length + index }));
  const columns = COLUMN_NAMES.map((name) => {
    const { buffer } = new COLUMNS[name](rows.map((row) => row[name]));
    return [name, Buffer.from(buffer).toString("base64")];
  });
  const forEachRank = <Item>(item: Item) => new Array<Item>(size).fill(item);
  const running: RankInfo = { state: "running", since: 0, detail: "", stack: 0, native: 0, locals: {} };
  return {
    cursor: { next: [], open: [], token: "", entries: 0, digests: {} },
    reset: true,
    live: false,
    origin: 0,
    now,
    limit,
    total: rows.length,
    entries: [...groups.map((group) => ({ ...group, label: group.name, backend: "" })), ...operations.map(signature)],
    operations: Object.fromEntries(columns),
    heartbeats: "",
    sections: {
      job: { name: "", attempt: 0, has_dump_time: true, reason: "" },
      processes: forEachRank({ host: "", pid: 0, library: "", device: "" }),
      marks: [],
      overview: null,
      variables: null,
      intervals: [],
      states: { ranks: forEachRank(running), stacks: [[]] },
      gpus: forEachRank([0, 0, NONE]),
      diagnosis: {
        status: "healthy",
        headline: { level: "healthy", label: "", text: "" },
        notices: [],
        findings: [],
        waits: [],
        notes: [],
        ...diagnosis,
      },
    },
  };
}

export function wait(ranks: number[], waitsFor: number[], fields: Partial<Wait> = {}): Wait {
  const operation = {
    group: "0",
    group_label: "0",
    op: "all_reduce",
    seq: 1,
    since: 1,
    since_ns: 1,
    working: [],
    paused: [],
  };
  return { ranks, waits_for: waitsFor, evidence: ranks.map((rank) => [rank, 0]), ...operation, ...fields };
}
