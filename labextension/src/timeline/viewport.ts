import type { Store } from "../data/store";
import { COMPLETED } from "../data/wire";

/** While following, how much is shown before the latest operation. */
const RECENT_MS = 10_000;
const SHORTEST_MS = 0.01;
const MARGIN = 0.02;

/** The stretch of time that the timeline shows. */
export class Viewport {
  start = 0;
  end = 1;
  /** It moves with a live job, and shows all of a recording. */
  following = true;
  /** The width that the user zoomed to while following. */
  private chosenSpan: number | null = null;
  private extent = 1;
  private live = false;

  get span(): number {
    return this.end - this.start;
  }

  track(store: Store): void {
    this.extent = Math.max(store.now, 1);
    this.live = store.live;
    if (!this.following) return;
    const { first, lastIssue, last } = activity(store);
    // A job that has gone idle keeps its last operations in sight.
    const end = Math.max(store.live ? last : store.now, first + SHORTEST_MS);
    const start = store.live ? Math.max(first, lastIssue - RECENT_MS) : first;
    const span = this.chosenSpan ?? (end - start) * (1 + 2 * MARGIN);
    this.end = end + span * MARGIN;
    this.start = this.end - span;
  }

  follow(following: boolean): void {
    this.following = following;
  }

  fit(): void {
    this.following = true;
    this.chosenSpan = null;
  }

  /** Without a pivot, a live view stays at the present. */
  zoom(factor: number, pivot?: number): void {
    const span = Math.min(Math.max(this.span * factor, SHORTEST_MS), this.extent * 1.2);
    if (pivot === undefined && this.following && this.live) {
      this.chosenSpan = span;
      return;
    }
    const centre = pivot ?? this.start + this.span / 2;
    this.place(centre - ((centre - this.start) / this.span) * span, span);
  }

  pan(fraction: number): void {
    this.place(this.start + fraction * this.span, this.span);
  }

  /** Show an operation at a readable size, unless it is already. */
  bringIn(begin: number, end: number): void {
    const readable = begin >= this.start && begin < this.end && end - begin > this.span / 100;
    if (!readable) this.frame(begin, end, 12);
  }

  keepInSight(time: number): void {
    if (time < this.start || time > this.end) this.place(time - this.span / 2, this.span);
  }

  frame(begin: number, end: number, widths: number): void {
    const span = Math.min(Math.max((end - begin) * widths, SHORTEST_MS * 100), this.extent * 1.1);
    this.place((begin + end - span) / 2, span);
  }

  private place(start: number, span: number): void {
    this.following = false;
    const slack = span / 10;
    this.start = Math.max(Math.min(start, this.extent + slack - span), -slack);
    this.end = this.start + span;
  }
}

function activity(store: Store): { first: number; lastIssue: number; last: number } {
  let [first, lastIssue, last] = [Infinity, -Infinity, -Infinity];
  const setup = new Set([...store.groups].filter((index) => store.group(index).backend === "setup"));
  for (const lane of store.lanes) {
    if (!lane.length) continue;
    // Starting up takes seconds, which would squeeze the operations after it.
    let row = 0;
    const { group, state } = lane.columns;
    while (row < lane.length - 1 && setup.has(group[row]) && state[row] === COMPLETED) row++;
    first = Math.min(first, lane.begin[row]);
    lastIssue = Math.max(lastIssue, lane.begin[lane.length - 1]);
    last = Math.max(last, lane.lastEnd);
  }
  if (first === Infinity) return { first: 0, lastIssue: 0, last: store.now };
  return { first, lastIssue, last: Math.min(last, store.now) };
}
