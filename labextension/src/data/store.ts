import { type Columns, decodeBase64, makeColumns } from "./columns";
import { familyOf } from "./families";
import { type Channel, Channels, type MatchedOperation } from "./matching";
import {
  type Cursor,
  type Frame,
  type Group,
  LOST,
  NONE,
  REJECTED,
  type Sections,
  type Signature,
  STARTED,
  type Update,
} from "./messages";
import { RankHistory } from "./rank-history";

/** All that the browser holds of one job. It is made from a full update and kept current by the later ones. */
export class Store {
  readonly histories: RankHistory[];
  readonly sections: Required<Sections>;
  readonly live: boolean;
  readonly origin: number;
  /** The index of each group that has been used, with the ranks that used it. */
  readonly groups = new Map<number, Set<number>>();
  /** The names of the operations that have been used. */
  readonly ops = new Set<string>();
  /** For each entry that is a signature, its index in FAMILIES. */
  readonly families: number[] = [];
  heartbeats = new Float32Array(0);
  now = 0;
  /** The number of operations in the recording, of which the browser may hold only the latest. */
  total = 0;
  /** Goes up whenever the bars of the timeline may have changed. */
  version = 0;
  private readonly entries: Update["entries"] = [];
  private readonly channels = new Channels();
  private open: Cursor["open"] = [];
  private blocked: MatchedOperation[] = [];

  constructor(first: Update) {
    this.sections = first.sections as Required<Sections>;
    this.live = first.live;
    this.origin = first.origin;
    this.histories = this.sections.processes.map(() => new RankHistory());
    this.apply(first);
  }

  apply(update: Update): void {
    Object.assign(this.sections, update.sections);
    for (const entry of update.entries) {
      this.entries.push(entry);
      this.families.push("op" in entry ? familyOf(entry.op) : NONE);
      if ("op" in entry) this.ops.add(entry.op);
    }
    this.heartbeats = new Float32Array(decodeBase64(update.heartbeats));
    // Without the time of the dump the recording ends as its last operation begins, and that one needs some width.
    this.now = this.lacksDumpTime ? update.now + Math.max(1, update.now / 8) : update.now;
    this.total = update.total;
    const changed = this.addOperations(makeColumns((name) => decodeBase64(update.operations[name])));
    this.closeForgotten(update.cursor.open, changed);
    const scratch = new Uint8Array(this.entries.length + 1);
    for (const history of changed) {
      history.trim(update.limit);
      history.summarise(scratch);
    }
    if (!changed.size && !update.sections.diagnosis) return;
    this.matchInexactChannels();
    this.markBlocked();
    this.version++;
  }

  /** True for PyTorch's dumps, which do not say when they were taken. */
  get lacksDumpTime(): boolean {
    return !this.sections.job.has_dump_time;
  }

  get hasSubgroups(): boolean {
    const groups = [...this.groups.keys()].map((index) => this.group(index));
    return new Set(groups.filter(({ backend }) => backend !== "setup").map(({ name }) => name)).size > 1;
  }

  get held(): number {
    return this.histories.reduce((sum, history) => sum + history.length, 0);
  }

  group(index: number): Group {
    return this.entries[index] as Group;
  }

  signature(index: number): Signature {
    return this.entries[index] as Signature;
  }

  stack(index: number): Frame[] {
    return index === NONE ? [] : (this.entries[index] as Frame[]);
  }

  /** Gloo's dumps do not list a group's ranks. For them, these are the ranks that are seen to use it. */
  ranksOfGroup(index: number): number[] {
    const { ranks } = this.group(index);
    return (ranks.length ? ranks : [...(this.groups.get(index) ?? [])]).filter((rank) => this.histories[rank]);
  }

  /** The rows are sorted by rank and id, so a rank's changed operations come before its new ones. */
  private addOperations(columns: Columns): Set<RankHistory> {
    const changed = new Set<RankHistory>();
    const channelOf = (index: number) => this.channelOf(columns, index);
    for (let from = 0, to = 0; from < columns.rank.length; from = to) {
      const rank = columns.rank[from];
      const history = this.histories[rank];
      while (to < columns.rank.length && columns.rank[to] === rank) to++;
      for (; from < to && !history.isNew(columns.id[from]); from++) {
        const row = history.find(columns.id[from]);
        if (row >= 0) history.replace(row, columns, from);
      }
      history.append(columns, from, to, channelOf);
      changed.add(history);
    }
    return changed;
  }

  private channelOf(columns: Columns, index: number): Channel {
    const rank = columns.rank[index];
    const group = columns.group[index];
    if (columns.group[index - 1] !== group || columns.rank[index - 1] !== rank || !this.groups.has(group)) {
      if (!this.groups.get(group)?.add(rank)) this.groups.set(group, new Set([rank]));
    }
    const channel = this.channels.of(rank, group, this.group(group), this.signature(columns.signature[index]));
    if (!columns.seq[index] && !(columns.flags[index] & REJECTED)) this.channels.markInexact(channel);
    return channel;
  }

  private matchInexactChannels(): void {
    if (!this.channels.inexact.size) return;
    for (const channel of this.channels.inexact) channel.matches.clear();
    for (const history of this.histories) history.matchInexactChannels();
  }

  private markBlocked(): void {
    for (const match of this.blocked) match.isBlocked = false;
    const { waits, findings } = this.sections.diagnosis;
    const mismatched = new Set(
      findings.flatMap(({ kind, evidence }) => (kind === "mismatch" ? evidence.map(String) : [])),
    );
    this.blocked = waits.flatMap(({ waits_for, evidence: [[rank, id]] }) => {
      const history = this.histories[rank];
      const isBlocked = waits_for.length > 0 || mismatched.has(String([rank, id]));
      return (isBlocked && history.matches[history.find(id)]) || [];
    });
    for (const match of this.blocked) match.isBlocked = true;
  }

  /** An operation that the monitor dropped while it was open would otherwise look stuck for ever. */
  private closeForgotten(open: Cursor["open"], changed: Set<RankHistory>): void {
    const stillOpen = new Set(open.map(([rank, id]) => `${rank}:${id}`));
    for (const [rank, id] of this.open) {
      const history = this.histories[rank];
      const row = stillOpen.has(`${rank}:${id}`) ? -1 : history.find(id);
      if (row < 0 || history.columns.state[row] > STARTED) continue;
      history.columns.state[row] = LOST;
      changed.add(history);
    }
    this.open = open;
  }
}
