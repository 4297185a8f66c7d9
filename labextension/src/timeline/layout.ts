import type { Wait } from "../data/messages";
import type { RankHistory } from "../data/rank-history";
import type { Role } from "../data/rank-status";
import { ranges } from "../view/format";
import type { Scene } from "../view/scene";
import { type Tracks, tracksOf } from "./tracks";
import type { Viewport } from "./viewport";

export const AXIS_HEIGHT = 40;
const TRACK_HEIGHT = 20;
const PADDING = 3;
/** Rows get thinner rather than make the timeline taller than this. */
const MAX_HEIGHT = 1024;

export interface Row extends Pick<Tracks, "bars" | "trackOfBar"> {
  /** The rank whose operations are drawn. In a row of folded ranks, the first or the selected one. */
  rank: number;
  history: RankHistory;
  size: number;
  label: string;
  role: Role;
  top: number;
  height: number;
  /** A thin row has one track and no padding. */
  tracks: number;
  padding: number;
}

/** Where everything lies, in CSS pixels. Drawing and picking share it. */
export class Layout {
  readonly rows: Row[] = [];
  readonly gutter: number;
  readonly height: number;
  readonly start: number;
  readonly end: number;
  /** Pixels a millisecond. */
  readonly scale: number;

  constructor(
    readonly scene: Scene,
    readonly width: number,
    viewport: Viewport,
  ) {
    this.height = this.stackRows();
    const longest = this.rows.reduce((most, row) => Math.max(most, row.label.length), 0);
    this.gutter = Math.round(Math.min(34 + longest * 6.6, width / 3));
    this.start = viewport.start;
    this.end = viewport.end;
    this.scale = (width - this.gutter) / viewport.span;
  }

  x(time: number): number {
    return this.gutter + (time - this.start) * this.scale;
  }

  time(x: number): number {
    return this.start + (x - this.gutter) / this.scale;
  }

  shows({ columns }: RankHistory, index: number): boolean {
    const { store, choices, now } = this.scene;
    if (choices.group !== null && choices.group !== columns.group[index]) return false;
    if (choices.op !== null && choices.op !== store.signature(columns.signature[index]).op) return false;
    return !(columns.issued[index] > now);
  }

  /** A bar's rectangle, clipped to the timeline. */
  box(row: Row, index: number): [x: number, y: number, width: number, height: number] {
    const { history } = row;
    const { now } = this.scene;
    const left = Math.max(this.x(Math.min(history.begin(index), now)), this.gutter - 4);
    const right = Math.min(this.x(Math.min(history.end(index), now)), this.width + 4);
    const height = (row.height - 2 * row.padding) / row.tracks;
    const top = row.top + row.padding + Math.min(row.trackOfBar[index], row.tracks - 1) * height;
    return [left, top, Math.max(right - left, 2), height - (row.padding ? 1 : 0)];
  }

  /** Where a culprit should have an operation that others wait in. */
  absence(row: Row): { wait: Wait; left: number; width: number } | null {
    const { waits, now } = this.scene;
    const { lastEnd } = row.history;
    if (row.role !== "culprit" || !row.padding || lastEnd === Infinity) return null;
    const wait = waits.find(({ waits_for }) => waits_for.includes(row.rank));
    if (!wait || wait.since === null) return null;
    const left = Math.max(this.x(Math.max(wait.since, lastEnd > now ? 0 : lastEnd)), this.gutter - 4);
    const width = Math.min(this.x(now), this.width + 4) - left;
    return width < 4 ? null : { wait, left, width };
  }

  private stackRows(): number {
    const { rows, store, selected } = this.scene;
    const room = MAX_HEIGHT / rows.length;
    const blamed = rows.filter(([{ role }]) => role === "culprit").length;
    const drawn = rows.map((members) => members.find((member) => member.rank === selected?.rank) ?? members[0]);
    const arranged = drawn.map(({ rank }) => tracksOf(store, store.histories[rank]));
    const mostTracks = arranged.reduce((most, { count }) => Math.max(most, count), 1);
    let top = AXIS_HEIGHT;
    for (const [index, members] of rows.entries()) {
      const { rank, role } = drawn[index];
      const { bars, trackOfBar } = arranged[index];
      const history = store.histories[rank];
      const roomy = room >= TRACK_HEIGHT + 2 * PADDING || (role === "culprit" && blamed <= 8);
      const tracks = roomy ? mostTracks : 1;
      const height = roomy ? tracks * (tracks > 1 ? 15 : TRACK_HEIGHT) + 2 * PADDING : Math.floor(room) || room;
      const label = members.length === 1 ? `rank ${rank}` : foldLabel(members.map((member) => member.rank));
      this.rows.push({
        rank,
        history,
        bars,
        trackOfBar,
        size: members.length,
        label,
        role,
        top,
        height,
        tracks,
        padding: roomy ? PADDING : 0,
      });
      top += height;
    }
    return Math.ceil(Math.max(top, AXIS_HEIGHT + TRACK_HEIGHT));
  }
}

function foldLabel(ranks: number[]): string {
  const listed = ranges(ranks, 2);
  return listed.includes("…") ? `${ranks[0]} and ${ranks.length - 1} alike` : listed;
}
