/** The numbers of one bar in `Tracks.bars`. esbuild inlines constants only from a file that imports nothing. */

export const BEGIN = 0;
export const READY = 1;
export const END = 2;
export const LOOK = 3;
export const BAR_LENGTH = 4;

/** A bar's look is its family, with these bits above it. */
export const FAMILY_BITS = 15;
export const IS_QUEUED = 16;
export const IS_BROKEN = 32;
