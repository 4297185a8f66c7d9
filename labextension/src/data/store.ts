import { familyOf } from "./families";
import { Lane } from "./lane";
import { Meetings } from "./meetings";
import {
  type Columns,
  type Frame,
  type Group,
  LOST,
  makeColumns,
  NONE,
  type Sections,
  type Signature,
  STARTED,
  type Update,
  unpack,
} from "./wire";

/** All that the browser holds of one job. It is made from a full update and kept current by the later ones. */
export class Store {
  readonly lanes: Lane[];
  readonly meetings = new Meetings();
  readonly entries: Update["entries"] = [];
  readonly sections: Sections;
  readonly live: boolean;
  readonly origin: number;
  /** The groups that have been seen, by their index in `entries`, and the names of the operations. */
  readonly groups = new Set<number>();
  readonly ops = new Set<string>();
  heartbeats = new Float32Array(0);
  now = 0;
  /** The number of operations in the recording, of which the lanes may hold only the latest. */
  total = 0;
  /** For each entry that is a signature, its family. */
  private readonly families: number[] = [];
  private open: Update["cursor"]["open"] = [];

  constructor(first: Update) {
    this.sections = first.sections as Sections;
    this.live = first.live;
    this.origin = first.origin;
    this.lanes = this.sections.hosts.map(() => new Lane());
    this.apply(first);
  }

  apply(update: Update): void {
    Object.assign(this.sections, update.sections);
    for (const entry of update.entries) {
      this.entries.push(entry);
      this.families.push("op" in entry ? familyOf(entry.op) : NONE);
    }
    this.heartbeats = new Float32Array(unpack(update.heartbeats));
    // PyTorch's dumps do not say when they were taken, and an open operation needs some width.
    this.now = this.timeless ? update.now + Math.max(1, update.now / 8) : update.now;
    this.total = update.total;
    const changed = this.take(update);
    this.closeForgotten(update.cursor.open, changed);
    for (const lane of changed) {
      lane.trim(update.limit, this.meetings);
      lane.arrange(this.families);
    }
    if (changed.size) for (const lane of this.lanes) lane.noteArrivals();
  }

  get timeless(): boolean {
    return this.sections.job.source === "pytorch";
  }

  get held(): number {
    return this.lanes.reduce((sum, lane) => sum + lane.length, 0);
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

  /** An update's rows are sorted by rank and id, so a rank's changed ones come before its new ones. */
  private take(update: Update): Set<Lane> {
    const ranks = new Int32Array(unpack(update.operations.rank));
    const columns = makeColumns((name) => unpack(update.operations[name]));
    const changed = new Set<Lane>();
    for (let from = 0, to = 0; from < ranks.length; from = to) {
      const rank = ranks[from];
      const lane = this.lanes[rank];
      while (ranks[to] === rank) to++;
      for (; from < to && !lane.follows(columns.id[from]); from++) {
        const row = lane.find(columns.id[from]);
        if (row >= 0) lane.replace(row, columns, from);
      }
      lane.append(columns, from, to, (index) => this.meet(rank, columns, index));
      changed.add(lane);
    }
    return changed;
  }

  private meet(rank: number, columns: Columns, index: number) {
    const groupIndex = columns.group[index];
    const signature = this.signature(columns.signature[index]);
    this.groups.add(groupIndex);
    this.ops.add(signature.op);
    const [id, seq] = [columns.id[index], columns.seq[index]];
    return this.meetings.join({ rank, id, seq, groupIndex, group: this.group(groupIndex), signature });
  }

  /** An operation that left the monitor's window while open would otherwise look stuck for ever. */
  private closeForgotten(open: Update["cursor"]["open"], changed: Set<Lane>): void {
    const stillOpen = new Set(open.map(([rank, id]) => `${rank}:${id}`));
    for (const [rank, id] of this.open) {
      const lane = this.lanes[rank];
      const row = stillOpen.has(`${rank}:${id}`) ? -1 : lane.find(id);
      if (row < 0 || lane.columns.state[row] > STARTED) continue;
      lane.columns.state[row] = LOST;
      changed.add(lane);
    }
    this.open = open;
  }
}
