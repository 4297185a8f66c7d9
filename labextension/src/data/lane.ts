import { BAR_LENGTH, BEGIN, END, IS_BROKEN, IS_QUEUED, LOOK, READY } from "./bar";
import type { Meeting, Meetings } from "./meetings";
import {
  ABORTED,
  COLUMN_NAMES,
  COLUMNS,
  COMPLETED,
  type Columns,
  FAILED,
  makeColumns,
  SCHEDULED,
  STARTED,
  TIMED,
} from "./wire";

export const MAX_TRACKS = 5;

/** One rank's operations, by id. They are columns and not objects, so that drawing 200,000 takes a frame. */
export class Lane {
  length = 0;
  columns = allocate(0);
  meetings: Meeting[] = [];
  /** All that drawing a bar takes, side by side: each further array slows that loop down. */
  bars = new Float64Array(0);
  track = new Uint8Array(0);
  tracks = 1;
  lastEnd = 0;
  /** Equal for ranks that call from the same places. */
  habits = 0;

  begin(row: number): number {
    return this.bars[row * BAR_LENGTH + BEGIN];
  }

  /** When the last of its peers arrived, which ends the waiting and begins the transfer. */
  ready(row: number): number {
    return this.bars[row * BAR_LENGTH + READY];
  }

  /** An open operation ends at Infinity. */
  end(row: number): number {
    return this.bars[row * BAR_LENGTH + END];
  }

  /** The row of an operation, or -1. */
  find(id: number): number {
    const ids = this.columns.id;
    let [low, high] = [0, this.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (ids[middle] < id) low = middle + 1;
      else high = middle;
    }
    return low < this.length && ids[low] === id ? low : -1;
  }

  follows(id: number): boolean {
    return this.length === 0 || id > this.columns.id[this.length - 1];
  }

  append(source: Columns, from: number, to: number, meet: (index: number) => Meeting): void {
    this.reserve(this.length + to - from);
    for (const name of COLUMN_NAMES) this.columns[name].set(source[name].subarray(from, to), this.length);
    for (let index = from; index < to; index++) {
      this.meetings.push(meet(index));
      this.arrive(this.length++);
    }
  }

  replace(row: number, source: Columns, index: number): void {
    const queued = this.isQueued(row);
    for (const name of COLUMN_NAMES) this.columns[name][row] = source[name][index];
    if (!queued) this.meetings[row].arrived--;
    this.arrive(row);
  }

  /** Forget the oldest operations, a fifth at a time so that it is seldom done. */
  trim(limit: number, meetings: Meetings): void {
    if (this.length <= limit * 1.25) return;
    const excess = this.length - limit;
    for (const name of COLUMN_NAMES) this.columns[name].copyWithin(0, excess, this.length);
    for (const meeting of this.meetings.splice(0, excess)) meetings.leave(meeting);
    this.length = limit;
  }

  /** Give each bar its look, and the first track that is free when it begins. `families` is by signature. */
  arrange(families: number[]): void {
    const { issued, started, ended, state, stack, signature } = this.columns;
    const busyUntil = new Float64Array(MAX_TRACKS).fill(-Infinity);
    this.tracks = 1;
    for (let row = 0; row < this.length; row++) {
      const begin = Number.isNaN(started[row]) ? issued[row] || 0 : started[row];
      const end = state[row] <= STARTED ? Infinity : Math.max(ended[row] || 0, begin);
      let track = 0;
      while (track < MAX_TRACKS - 1 && busyUntil[track] > begin) track++;
      busyUntil[track] = Math.max(busyUntil[track], end);
      this.tracks = Math.max(this.tracks, track + 1);
      const broken = state[row] === FAILED || state[row] === ABORTED;
      const at = row * BAR_LENGTH;
      this.bars[at + BEGIN] = begin;
      this.bars[at + END] = end;
      this.bars[at + LOOK] = families[signature[row]] | (broken ? IS_BROKEN : 0) | (this.isQueued(row) ? IS_QUEUED : 0);
      this.track[row] = track;
    }
    this.lastEnd = Math.max(...busyUntil);
    this.habits = 0;
    for (const site of new Set(stack.subarray(0, this.length))) this.habits ^= Math.imul(site + 2, 0x9e3779b1);
  }

  /** Bring `ready` up to date, which a change in any other lane calls for. */
  noteArrivals(): void {
    const { state } = this.columns;
    for (let row = 0; row < this.length; row++) {
      const { arrived, expected, lastArrival } = this.meetings[row];
      this.bars[row * BAR_LENGTH + READY] = arrived >= expected || state[row] === COMPLETED ? lastArrival : Infinity;
    }
  }

  /** Issued, but known not to have begun: it is behind other work on its stream. */
  isQueued(row: number): boolean {
    return this.columns.state[row] === SCHEDULED && (this.columns.flags[row] & TIMED) !== 0;
  }

  private arrive(row: number): void {
    const meeting = this.meetings[row];
    const issued = this.columns.issued[row] || 0;
    meeting.firstIssue = Math.min(meeting.firstIssue, issued);
    if (this.isQueued(row)) return;
    meeting.arrived++;
    meeting.lastArrival = Math.max(meeting.lastArrival, this.columns.started[row] || issued);
  }

  private reserve(length: number): void {
    if (length <= this.track.length) return;
    const capacity = Math.ceil(length * 1.25);
    const old = this.columns;
    this.columns = allocate(capacity);
    for (const name of COLUMN_NAMES) this.columns[name].set(old[name]);
    this.bars = new Float64Array(capacity * BAR_LENGTH);
    this.track = new Uint8Array(capacity);
  }
}

function allocate(capacity: number): Columns {
  return makeColumns((name) => new ArrayBuffer(capacity * COLUMNS[name].BYTES_PER_ELEMENT));
}
