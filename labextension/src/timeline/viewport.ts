import type { Store } from "../data/store";

/** While following, how much is shown before the latest operation. */
const RECENT_MS = 10_000;
const SHORTEST_MS = 0.01;
const MARGIN = 0.02;

/** The stretch of time that the timeline shows. */
export class Viewport {
  start = 0;
  end = 1;
  /** While true, it moves with a live job, or shows all of a recording. */
  following = true;
  /** The width that the user zoomed to while following. */
  private chosenSpan: number | null = null;
  private isZoomed = false;
  private extent = 1;
  private live = false;
  private at: number | null = null;

  get span(): number {
    return this.end - this.start;
  }

  /** `at` is the scrubber's time, or null for the end. */
  track(store: Store, at: number | null): void {
    this.extent = Math.max(store.now, 1);
    this.live = store.live;
    if (!this.following && at !== null && at !== this.at) this.keepInSight(at);
    this.at = at;
    if (!this.following) return;
    const [start, latest] = activity(store);
    // While scrubbing, the operations so far fill the width.
    const end = at === null || at <= start ? latest : at;
    const span = this.chosenSpan ?? Math.max(end - start, SHORTEST_MS) * (1 + 2 * MARGIN);
    this.end = end + span * MARGIN;
    this.start = this.end - span;
  }

  /** A live view keeps its zoom. A recording has nothing to follow. */
  follow(following: boolean): void {
    if (!this.live) return;
    if (following && this.isZoomed) this.chosenSpan = this.span;
    this.following = following;
  }

  fit(): void {
    this.following = true;
    this.chosenSpan = null;
    this.isZoomed = false;
  }

  /** Without a pivot, a live view stays at the present. */
  zoom(factor: number, pivot?: number): void {
    const span = Math.min(Math.max(this.span * factor, SHORTEST_MS), this.extent * 1.2);
    this.isZoomed = true;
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
    this.isZoomed = true;
    this.place((begin + end - span) / 2, span);
  }

  private place(start: number, span: number): void {
    this.following = false;
    const slack = span / 10;
    this.start = Math.max(Math.min(start, this.extent + slack - span), -slack);
    this.end = this.start + span;
  }
}

/** From the first recent operation to the end of the last. A job that has gone idle keeps those in sight. */
function activity({ histories, live, now }: Store): [start: number, end: number] {
  const used = histories.filter((history) => history.length);
  if (!used.length) return [0, now];
  const latest = used.reduce((time, history) => Math.max(time, history.begin(history.length - 1)), 0);
  let start = latest;
  let end = latest;
  for (const history of used) {
    const row = live ? history.firstRowFrom("issued", latest - RECENT_MS) : 0;
    if (row < history.length) start = Math.min(start, history.begin(row));
    end = Math.max(end, history.lastEnd);
  }
  return [start, live ? Math.min(end, now) : now];
}
