/** What the feed sends; nbflight/view/wire.py is the other side. Times are milliseconds after `origin`. */

export const NONE = -1;
export const SCHEDULED = 0;
export const STARTED = 1;
export const COMPLETED = 2;
export const FAILED = 3;
export const ABORTED = 4;
export const LOST = 5;
export const STATE_NAMES = ["scheduled", "started", "completed", "failed", "aborted", "end unknown"];
export const TIMED = 1;

export interface Frame {
  file: string;
  line: number;
  function: string;
  source: string;
  place: string;
  cell: number | null;
  user: boolean;
}

export interface Group {
  name: string;
  label: string;
  ranks: number[];
  backend: string;
}

export interface Signature {
  op: string;
  input_shapes: number[][];
  output_shapes: number[][];
  input_dtypes: string[];
  output_dtypes: string[];
  reduce_op: string;
  root: number;
  peer: number;
  tag: number;
  input_splits: number[];
  output_splits: number[];
  members: number[];
  /** Equal for calls that agree in all that they must. */
  terms: number;
}

/** A rank, and the id of one of its operations. */
export type Reference = [rank: number, id: number];

export interface Finding {
  kind: string;
  proven: boolean;
  culprits: number[];
  waiting: number[];
  summary: string;
  details: string[];
  advice: string;
  locations: { ranks: number[]; frame: Frame }[];
  evidence: Reference[];
}

export interface Wait {
  ranks: number[];
  waits_for: number[];
  group: string;
  op: string;
  seq: number;
  since: number | null;
  evidence: Reference[];
}

export interface Diagnosis {
  status: "healthy" | "fault" | "inconclusive";
  findings: Finding[];
  waits: Wait[];
  notes: string[];
}

export interface RankState {
  state: string;
  since: number | null;
  detail: string;
  stack: number;
  native: number;
  locals: Record<string, string>;
}

export interface Mark {
  time: number | null;
  kind: string;
  text: string;
  number: number;
  rank: number;
}

/** How things stand at one time. */
export interface Moment {
  at?: number;
  states: { ranks: RankState[]; stacks: Frame[][] };
  gpus: [memory: number, total: number, use: number][];
  diagnosis: Diagnosis;
}

export interface Sections extends Moment {
  job: { name: string; attempt: number; source: string; reason: string };
  hosts: [host: string, pid: number, library: string, device: string][];
  marks: Mark[];
  spells: { rank: number; state: string; start: number; end: number | null }[];
}

export const COLUMNS = {
  id: Float64Array,
  seq: Float64Array,
  issued: Float64Array,
  started: Float64Array,
  ended: Float64Array,
  gpu: Float64Array,
  group: Int32Array,
  signature: Int32Array,
  stack: Int32Array,
  state: Uint8Array,
  flags: Uint8Array,
};
export type ColumnName = keyof typeof COLUMNS;
export type Columns = { [Name in ColumnName]: InstanceType<(typeof COLUMNS)[Name]> };
export const COLUMN_NAMES = Object.keys(COLUMNS) as ColumnName[];

export interface Update {
  cursor: { open: [...Reference, ...number[]][] };
  reset: boolean;
  live: boolean;
  origin: number;
  now: number;
  limit: number;
  total: number;
  entries: (Group | Signature | Frame[])[];
  operations: Record<ColumnName | "rank", string>;
  heartbeats: string;
  sections: Partial<Sections>;
}

export function unpack(base64: string): ArrayBuffer {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes.buffer;
}

export function makeColumns(contents: (name: ColumnName) => ArrayBuffer): Columns {
  return Object.fromEntries(COLUMN_NAMES.map((name) => [name, new COLUMNS[name](contents(name))])) as Columns;
}
