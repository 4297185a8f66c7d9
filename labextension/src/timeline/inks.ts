/** A pixel's ink is its colour's number plus its style. Like data/bar.ts, this must import nothing. */

export const PAPER = 0;
export const STRIPE = 1;
export const BLAMED = 2;
export const BROKEN = 3;
export const FIRST_FAMILY = 4;
export const WAITING = 16;
export const QUEUED = 32;
