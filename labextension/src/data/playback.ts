/** The pace of Play. Time in which nothing happens, such as the start-up of the ranks, passes quickly. */

import type { RankHistory } from "./rank-history";

const STRETCHES = 2000;
const SAMPLED_RANKS = 8;
/** The share of the playing time for the stretches in which operations begin, only wait, or are absent. */
const SHARES = [0.65, 0.3, 0.05];

export interface Stretch {
  start: number;
  end: number;
  /** Its share of the playing time. */
  weight: number;
}

export function busyStretches(histories: RankHistory[], length: number): Stretch[] {
  const width = length / STRETCHES;
  const kinds = new Uint8Array(STRETCHES).fill(2);
  const sampled = histories.slice(0, SAMPLED_RANKS);
  const eachOperation = (visit: (first: number, last: number) => void) => {
    for (const history of sampled) {
      for (let row = 0; row < history.length; row++) {
        visit(Math.floor(history.begin(row) / width), Math.floor(Math.min(history.end(row), length) / width));
      }
    }
  };
  eachOperation((first, last) => kinds.fill(1, first, last + 1));
  eachOperation((first) => kinds.fill(0, first, first + 1));
  const counts = SHARES.map((_, kind) => kinds.filter((other) => other === kind).length);
  return [...kinds].map((kind, at) => ({
    start: at * width,
    end: (at + 1) * width,
    weight: SHARES[kind] / counts[kind],
  }));
}

/** The weight that has been played at `time`. */
export function shareAt(stretches: Stretch[], time: number): number {
  const played = ({ start, end, weight }: Stretch) => weight * Math.min(Math.max((time - start) / (end - start), 0), 1);
  return stretches.reduce((sum, stretch) => sum + played(stretch), 0);
}

/** The time at which `share` has been played, or Infinity past the end. */
export function timeAt(stretches: Stretch[], share: number): number {
  let left = share;
  for (const { start, end, weight } of stretches) {
    if (left < weight) return start + ((end - start) * left) / weight;
    left -= weight;
  }
  return Infinity;
}
