import { ABORTED, FAILED } from "../data/messages";
import type { RankHistory } from "../data/rank-history";
import type { Store } from "../data/store";
import { BAR_LENGTH, BEGIN, END, IS_BROKEN, IS_QUEUED, LOOK, READY } from "./bar-fields";

export const MAX_TRACKS = 5;

/** One rank's bars. Operations that overlap in time are drawn in separate tracks of its row. */
export interface Tracks {
  /** The numbers of bar-fields.ts for each bar, side by side: each further array would slow the drawing loop. */
  bars: Float64Array;
  trackOfBar: Uint8Array;
  count: number;
  version: number;
}

const cache = new WeakMap<RankHistory, Tracks>();

/** Worked out only for the ranks that are drawn, which in a large job are few. */
export function tracksOf(store: Store, history: RankHistory): Tracks {
  let tracks = cache.get(history);
  const capacity = history.columns.id.length;
  if (tracks?.trackOfBar.length !== capacity) {
    tracks = {
      bars: new Float64Array(capacity * BAR_LENGTH),
      trackOfBar: new Uint8Array(capacity),
      count: 1,
      version: -1,
    };
    cache.set(history, tracks);
  }
  if (tracks.version !== store.version) arrange(tracks, history, store.families);
  tracks.version = store.version;
  return tracks;
}

/** Give each bar its look, and the first track that is free when it begins. */
function arrange(tracks: Tracks, history: RankHistory, families: number[]): void {
  const { bars, trackOfBar } = tracks;
  const { state, signature } = history.columns;
  const busyUntil = new Float64Array(MAX_TRACKS).fill(-Infinity);
  tracks.count = 1;
  for (let row = 0, at = 0; row < history.length; row++, at += BAR_LENGTH) {
    const begin = history.begin(row);
    const end = history.end(row);
    let track = 0;
    while (track < MAX_TRACKS - 1 && busyUntil[track] > begin) track++;
    busyUntil[track] = Math.max(busyUntil[track], end);
    tracks.count = Math.max(tracks.count, track + 1);
    const broken = state[row] === FAILED || state[row] === ABORTED;
    bars[at + BEGIN] = begin;
    bars[at + READY] = history.ready(row);
    bars[at + END] = end;
    bars[at + LOOK] = families[signature[row]] | (broken ? IS_BROKEN : 0) | (history.isQueued(row) ? IS_QUEUED : 0);
    trackOfBar[row] = track;
  }
}
