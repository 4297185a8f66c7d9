import { COLUMN_NAMES, type Columns, makeColumns } from "./columns";
import { type Channel, MatchedOperation } from "./matching";
import { COLUMNS, COMPLETED, FAILED, REJECTED, SCHEDULED, STARTED, TIMED } from "./messages";

/** One rank's operations, sorted by id. They are columns and not objects, so that 200,000 can be drawn in a frame. */
export class RankHistory {
  length = 0;
  columns = allocate(0);
  readonly matches: MatchedOperation[] = [];
  /** When its last operation ended, or Infinity if one is open. */
  lastEnd = 0;
  /** Equal for ranks whose operations come from the same set of call stacks. */
  callSitesHash = 0;

  begin(row: number): number {
    const started = this.columns.started[row];
    return Number.isNaN(started) ? this.columns.issued[row] || 0 : started;
  }

  /** When the last of its peers arrived, which ends the waiting and begins the transfer. */
  ready(row: number): number {
    const match = this.matches[row];
    return this.columns.state[row] === COMPLETED || match.allHaveArrived ? match.lastArrival : Infinity;
  }

  /** An open operation ends at Infinity. */
  end(row: number): number {
    return this.columns.state[row] <= STARTED ? Infinity : Math.max(this.columns.ended[row] || 0, this.begin(row));
  }

  /** True if it was issued but is known not to have begun, because it is behind other work on its stream. */
  isQueued(row: number): boolean {
    return this.columns.state[row] === SCHEDULED && (this.columns.flags[row] & TIMED) !== 0;
  }

  /** The row of an operation, or -1. */
  find(id: number): number {
    const row = this.firstRowFrom("id", id);
    return row < this.length && this.columns.id[row] === id ? row : -1;
  }

  /** The first row whose id, or time of issue, is at least `value`. */
  firstRowFrom(column: "id" | "issued", value: number): number {
    const values = this.columns[column];
    let low = 0;
    let high = this.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (values[middle] >= value) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  isNew(id: number): boolean {
    return this.length === 0 || id > this.columns.id[this.length - 1];
  }

  append(source: Columns, from: number, to: number, channelOf: (index: number) => Channel): void {
    this.reserve(this.length + to - from);
    for (const name of COLUMN_NAMES) this.columns[name].set(source[name].subarray(from, to), this.length);
    for (let index = from; index < to; index++) {
      const channel = channelOf(index);
      const isMatched = channel.isExact && !(source.flags[index] & REJECTED);
      this.match(this.length++, channel, isMatched ? source.seq[index] : null);
    }
  }

  /** Take the new state of an operation that was open. */
  replace(row: number, source: Columns, index: number): void {
    const match = this.matches[row];
    if (!this.isQueued(row)) match.arrived--;
    for (const name of COLUMN_NAMES) this.columns[name][row] = source[name][index];
    if (this.columns.flags[row] & REJECTED) {
      match.channel.leave(match);
      this.match(row, match.channel, null);
    } else {
      this.noteArrival(row);
    }
  }

  /** Where numbers cannot be compared, a rank's k-th unfinished call matches its peer's k-th. */
  matchInexactChannels(): void {
    const { state, flags } = this.columns;
    const counts = new Map<Channel, number>();
    for (let row = 0; row < this.length; row++) {
      const { channel, position } = this.matches[row];
      if (channel.isExact || flags[row] & REJECTED) continue;
      if (state[row] <= STARTED || state[row] === FAILED) {
        const count = (counts.get(channel) ?? 0) + 1;
        counts.set(channel, count);
        this.match(row, channel, count);
      } else if (position !== null) {
        this.match(row, channel, null);
      }
    }
  }

  /** Forget the oldest operations. It waits until there are a quarter too many, so that it is seldom done. */
  trim(limit: number): void {
    if (this.length <= limit * 1.25) return;
    const excess = this.length - limit;
    for (const name of COLUMN_NAMES) this.columns[name].copyWithin(0, excess, this.length);
    for (const match of this.matches.splice(0, excess)) match.channel.leave(match);
    this.length = limit;
  }

  /** Bring `lastEnd` and `callSitesHash` up to date. `seen` is scratch space with a byte for each stack and NONE. */
  summarise(seen: Uint8Array): void {
    const { stack, state, ended } = this.columns;
    let lastEnd = this.length ? this.begin(this.length - 1) : 0;
    let hash = 0;
    seen.fill(0);
    for (let row = 0; row < this.length; row++) {
      if (state[row] <= STARTED) lastEnd = Infinity;
      else if (ended[row] > lastEnd) lastEnd = ended[row];
      const site = stack[row] + 1;
      if (seen[site]) continue;
      seen[site] = 1;
      hash ^= Math.imul(site + 1, 0x9e3779b1);
    }
    this.lastEnd = lastEnd;
    this.callSitesHash = hash;
  }

  private match(row: number, channel: Channel, position: number | null): void {
    const seq = this.columns.seq[row];
    this.matches[row] = position === null ? new MatchedOperation(channel, seq, null) : channel.join(position, seq);
    this.noteArrival(row);
  }

  private noteArrival(row: number): void {
    const match = this.matches[row];
    const issued = this.columns.issued[row] || 0;
    if (issued < match.firstIssue) match.firstIssue = issued;
    if (this.isQueued(row)) return;
    match.arrived++;
    const arrival = this.columns.started[row] || issued;
    if (arrival > match.lastArrival) match.lastArrival = arrival;
  }

  private reserve(length: number): void {
    if (length <= this.columns.id.length) return;
    const old = this.columns;
    this.columns = allocate(Math.ceil(length * 1.25));
    for (const name of COLUMN_NAMES) this.columns[name].set(old[name]);
  }
}

function allocate(capacity: number): Columns {
  return makeColumns((name) => new ArrayBuffer(capacity * COLUMNS[name].BYTES_PER_ELEMENT));
}
