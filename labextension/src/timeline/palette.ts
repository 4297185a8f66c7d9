/** An index into the timeline's palette is a colour's number plus a style. Like bar-fields.ts, this must import nothing. */

export const BACKGROUND = 0;
export const STRIPE = 1;
export const CULPRIT_ROW = 2;
export const BROKEN = 3;
export const FIRST_FAMILY = 4;
export const WAITING = 16;
export const QUEUED = 32;
