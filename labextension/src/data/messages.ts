// Generated from nbflight/view/messages.py by scripts/typescript-types. Do not edit.

export const NONE = -1;
export const SCHEDULED = 0;
export const STARTED = 1;
export const COMPLETED = 2;
export const FAILED = 3;
export const ABORTED = 4;
export const LOST = 5;
export const TIMED = 1;
export const DETACHED = 2;
export const END_IS_BOUND = 4;
export const REFUSED = 8;
export const REJECTED = 16;
export const REPLAYED = 32;

export const COLUMNS = {
  rank: Int32Array,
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

/** What an operation was called with. Calls that agree in all that they must have one `agreement`. */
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
  agreement: number;
}

/** `frames` has one frame for each of `locations`, and `cause_frames` for the cause and its `related`. */
export interface Finding {
  kind: "missing" | "mismatch" | "deadlock" | "stalled" | "dead" | "raised" | "stopped" | "gil" | "straggler" | "nonfinite" | "diverged" | "same_data" | "crossed";
  severity: "fault" | "warning";
  proven: boolean;
  culprits: number[];
  waiting: number[];
  group: string | null;
  op: string | null;
  seq: number | null;
  summary: string;
  locations: LocationJson[];
  details: string[];
  advice: string;
  evidence: [number, number][];
  since_ns: number;
  cause: CauseJson | null;
  step: number | null;
  cell: number | null;
  since: number | null;
  frames: Frame[];
  cause_frames: Frame[];
}

export interface LocationJson {
  ranks: number[];
  file: string;
  line: number;
  function: string;
  source: string;
}

export interface CauseJson {
  file: string;
  line: number;
  source: string;
  summary: string;
  certain: boolean;
  function: string;
  paths: PathJson[];
  related: LocationJson[];
}

export interface PathJson {
  ranks: number[];
  text: string;
}

export interface Wait {
  ranks: number[];
  waits_for: number[];
  group: string;
  op: string;
  seq: number;
  since_ns: number;
  evidence: [number, number][];
  working: LocationJson[];
  paused: LocationJson[];
  since: number | null;
  group_label: string;
}

export interface Diagnosis {
  status: string;
  headline: Headline;
  notices: string[];
  findings: Finding[];
  waits: Wait[];
  notes: string[];
}

export interface Headline {
  level: "fault" | "attention" | "waiting" | "warning" | "healthy" | "inconclusive" | "ended" | "unknown";
  label: string;
  text: string;
}

/** `stack` and `native` are indices into `States.stacks`. */
export interface RankInfo {
  state: "unknown" | "running" | "idle" | "raised" | "gil" | "stopped" | "dead" | "exited" | "unreachable" | "unrecorded" | "paused";
  since: number | null;
  detail: string;
  stack: number;
  native: number;
  locals: Record<string, string>;
}

export interface States {
  ranks: RankInfo[];
  stacks: Frame[][];
}

/** The ranks' states and the diagnosis at one time. A GPU is bytes used, bytes in all, percent busy. */
export interface Moment {
  at: number;
  states: States;
  gpus: [number, number, number][];
  diagnosis: Diagnosis;
}

/** PyTorch's dumps do not say when they were taken, so `has_dump_time` is false for them. */
export interface JobInfo {
  name: string;
  attempt: number;
  has_dump_time: boolean;
  reason: string;
}

export interface Process {
  host: string;
  pid: number;
  library: string;
  device: string;
}

export interface Mark {
  time: number | null;
  kind: string;
  text: string;
  number: number;
  rank: number;
}

/** A time during which a rank was in an abnormal state, such as suspended. */
export interface StateInterval {
  rank: number;
  state: "unknown" | "running" | "idle" | "raised" | "gil" | "stopped" | "dead" | "exited" | "unreachable";
  start: number;
  end: number | null;
}

/** One rank's, by backward pass. A norm is None where it was NaN or inf. */
export interface GradientNorms {
  rank: number;
  cell: number;
  is_local: boolean;
  steps: number[];
  times: number[];
  norms: (number | null)[];
}

/** The parts of an update that are sent only when they have changed. */
export interface Sections {
  job?: JobInfo;
  processes?: Process[];
  marks?: Mark[];
  intervals?: StateInterval[];
  states?: States;
  gpus?: [number, number, number][];
  diagnosis?: Diagnosis;
  gradients?: GradientNorms[] | null;
  variables?: Inspected | null;
  overview?: JobOverview | null;
}

/** `values` is for an expression. Without one, `variables` has those that differ between ranks. */
export interface Inspected {
  values: Value[];
  variables: Variable[];
  frames: Value[];
  depth: number;
  unanswered: Value[];
}

export interface Value {
  ranks: number[];
  text: string;
}

export interface Variable {
  name: string;
  place: string;
  values: Value[];
}

/** The part of a job's state that does not grow with its ranks. */
export interface JobOverview {
  job: JobSummary;
  headline: Headline;
  outcome: Outcome | null;
  epoch: number;
  is_aborting: boolean;
  abort_report: string[];
  can_dismiss: boolean;
  last_fault: PastFault | null;
}

export interface JobSummary {
  id: string;
  name: string;
  label: string;
  kind: string;
  attempt: number;
  world_size: number;
  abort_effect: string;
}

/** How a job has ended. */
export interface Outcome {
  how: "finished" | "stopped" | "failed" | "crashed" | "aborted" | "interrupted" | "ended";
  text: string;
  time_ns: number;
  recording: string;
}

/** The latest fault, as it stood before it was aborted or cleared by itself. */
export interface PastFault {
  verdict: string;
  summary: string;
  culprits: number[];
  time_ns: number;
  epoch: number;
}

/** The first id of each rank that was not sent, and the rank, id, state and flags of open operations. */
export interface Position {
  next: number[];
  open: [number, number, number, number][];
}

/** What a browser already has. It sends this back unchanged to get the next update. */
export interface Cursor {
  next: number[];
  open: [number, number, number, number][];
  token: string;
  entries: number;
  digests: Record<string, number>;
}

/** `operations` and `heartbeats` are little-endian arrays in base64. */
export interface Update {
  cursor: Cursor;
  reset: boolean;
  live: boolean;
  origin: number;
  now: number;
  limit: number;
  total: number;
  entries: (Group | Signature | Frame[])[];
  operations: Record<string, string>;
  heartbeats: string;
  sections: Sections;
}

/** With `at` the answer is a Moment, and otherwise an Update. `path` names a file on the server. */
export interface Query {
  cursor?: Cursor | null;
  at?: number;
  path?: string;
}

export interface InspectQuery {
  expression: string;
  frame: number;
}

/** The data in an HTML export. */
export interface Export {
  update: Update;
  moments: Moment[];
}

/** Ranks that were started without nbflight, and can be scanned. */
export interface UnrecordedJob {
  name: string;
  pids: number[];
}

/** The running jobs and those that have ended lately, oldest first. */
export interface JobList {
  jobs: JobOverview[];
  unrecorded: UnrecordedJob[];
}

/** What a cell shows of the faults that appear while it runs. `marks` has the ids of their cells. */
export interface Card {
  job: string;
  epoch: number;
  diagnosis: Diagnosis;
  marks: Mark[];
}

/** Stands in a notebook beside the widget, and lets JupyterLab show the view with no kernel. */
export interface SavedView {
  job: string;
  text: string;
}

export interface DumpResult {
  path: string;
}

/** What each of the view's buttons gets back. */
export interface CommandResults {
  dump: DumpResult;
  abort: AbortReport;
  dismiss: null;
}

/** The latest abort, which may be under way. */
export interface AbortReport {
  epoch: number;
  phase: "dump" | "hold" | "cut" | "done";
  reason: string;
  time_ns: number;
  ends: boolean;
  may_restart: boolean;
  findings: FindingJson[];
  dump: string | null;
  dump_problem: string;
  stuck: StuckRank[];
  error: string;
}

export interface FindingJson {
  kind: "missing" | "mismatch" | "deadlock" | "stalled" | "dead" | "raised" | "stopped" | "gil" | "straggler" | "nonfinite" | "diverged" | "same_data" | "crossed";
  severity: "fault" | "warning";
  proven: boolean;
  culprits: number[];
  waiting: number[];
  group: string | null;
  op: string | null;
  seq: number | null;
  summary: string;
  locations: LocationJson[];
  details: string[];
  advice: string;
  evidence: [number, number][];
  since_ns: number;
  cause: CauseJson | null;
  step: number | null;
  cell: number | null;
}

export interface StuckRank {
  rank: number;
  why: string;
}

export interface ErrorReply {
  message: string;
}

/** From the widget to its kernel. "hello" says whether the widget needs the kernel to push updates. */
export interface WidgetRequest {
  request: string;
  name: "view" | "hello" | "dump" | "abort" | "dismiss" | "inspect";
  query: Query;
  inspect: InspectQuery | null;
  needs_pushes: boolean;
}

/** From the kernel to its widget: the reply to a request, a numbered update, or the job's end. */
export interface KernelMessage {
  request?: string;
  result?: unknown;
  error?: string;
  update?: Update;
  serial?: number;
  ended?: boolean;
}
