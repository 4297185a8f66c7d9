/** The bars, written straight into pixels: a `fillRect` for each is far too slow for a large job. */

import { MAX_TRACKS } from "../data/lane";
import { ABORTED, FAILED } from "../data/wire";
import { FAMILIES, type Theme } from "../view/theme";
import type { Layout, Row } from "./layout";

// A pixel's ink is its colour's number plus its style.
const PAPER = 0;
const STRIPE = 1;
const BLAMED = 2;
const BROKEN = 3;
const FIRST_FAMILY = 4;
const WAITING = 16;
const QUEUED = 32;
const HATCH_PERIOD = 6;

export class Bars {
  private image = new ImageData(1, 1);
  private pixels = new Uint32Array(0);
  /** One line of inks for each track of the row being drawn. */
  private lines = new Uint8Array(0);

  paint(context: CanvasRenderingContext2D, layout: Layout, ratio: number): void {
    const { width, height } = context.canvas;
    if (this.image.width !== width || this.image.height !== height) {
      this.image = new ImageData(width, height);
      this.pixels = new Uint32Array(this.image.data.buffer);
      this.lines = new Uint8Array(width * MAX_TRACKS);
    }
    const palette = makePalette(layout.scene.theme);
    this.pixels.fill(palette[PAPER]);
    layout.rows.forEach((row, index) => {
      const ground = row.role === "culprit" ? BLAMED : index % 2 && row.padding ? STRIPE : PAPER;
      const [top, bottom] = [row.top, row.top + row.height].map((y) => Math.round(y * ratio));
      if (row.padding) this.pixels.fill(palette[ground], top * width, bottom * width);
      this.lines.fill(ground, 0, width * row.tracks);
      this.trace(row, layout, ratio);
      this.copyTracks(row, palette, ratio);
    });
    context.putImageData(this.image, 0, 0);
  }

  private trace({ lane, tracks, padding }: Row, layout: Layout, ratio: number): void {
    const { lines } = this;
    const { width } = this.image;
    const { families, start } = layout;
    const { begin, end, track, length } = lane;
    const { group, signature, state } = lane.columns;
    const { now } = layout.scene;
    const stop = Math.min(now, layout.end);
    const [scale, left] = [layout.scale * ratio, Math.round(layout.gutter * ratio)];
    const thinnest = padding ? Math.round(2 * ratio) : 1;
    for (let index = 0; index < length; index++) {
      const family = families[signature[index]];
      if (end[index] < start || begin[index] > stop || family < 0 || families[group[index]] < 0) continue;
      const until = Math.min(end[index], stop);
      const from = begin[index] > start ? (left + (begin[index] - start) * scale) | 0 : left;
      let to = (left + (until - start) * scale) | 0;
      const broken = (state[index] === FAILED || state[index] === ABORTED) && end[index] <= now;
      const ink = broken ? BROKEN : FIRST_FAMILY + family;
      const line = track[index] < tracks ? track[index] * width : (tracks - 1) * width;
      let x = from;
      if (to - from > thinnest) {
        if (to - from > 4 * thinnest) to--; // A gap tells it from the next.
        const ready = lane.ready(index);
        const split = ready < until ? (left + (ready - start) * scale) | 0 : to;
        const style = lane.isQueued(index) ? QUEUED : WAITING;
        for (; x < split && x < to; x++) lines[line + x] = ink + style;
      } else {
        to = Math.min(from + thinnest, width);
      }
      for (; x < to; x++) lines[line + x] = ink;
    }
  }

  private copyTracks(row: Row, palette: Uint32Array, ratio: number): void {
    const pitch = (row.height - 2 * row.padding) / row.tracks;
    for (let track = 0; track < row.tracks; track++) {
      const y = row.top + row.padding + track * pitch;
      const [top, bottom] = [y, y + pitch - (pitch > 4 ? 1 : 0)].map((edge) => Math.round(edge * ratio));
      this.copyLine(track, top, bottom, palette, Math.round(HATCH_PERIOD * ratio));
    }
  }

  private copyLine(track: number, top: number, bottom: number, palette: Uint32Array, period: number): void {
    const { pixels, lines } = this;
    const { width } = this.image;
    const line = track * width;
    const stroke = bottom - top > 4 ? period / 3 : 0;
    for (let y = top; y < bottom; y++) {
      const offset = y * width;
      if (y - top >= (stroke ? period : 1)) {
        const source = offset - (stroke ? period : 1) * width;
        pixels.copyWithin(offset, source, source + width);
      } else if (stroke) {
        for (let x = 0; x < width; x++) {
          pixels[offset + x] = palette[lines[line + x] + ((x + y) % period < stroke ? HATCH : 0)];
        }
      } else {
        for (let x = 0; x < width; x++) pixels[offset + x] = palette[lines[line + x]];
      }
    }
  }
}

/** The second half of the palette has the colours of the hatching's strokes. */
const HATCH = 64;

function makePalette(theme: Theme): Uint32Array {
  const palette = new Uint32Array(2 * HATCH);
  const set = (ink: number, colour: string, share: number, strokeShare = share) => {
    palette[ink] = blend(theme.paper, colour, share);
    palette[ink + HATCH] = blend(theme.paper, colour, strokeShare);
  };
  set(PAPER, theme.paper, 1);
  set(STRIPE, theme.stripe, 1);
  set(BLAMED, theme.fault, 0.1);
  ["#d33a45", ...FAMILIES.map((family) => family.colour)].forEach((colour, index) => {
    set(BROKEN + index, colour, 1);
    set(BROKEN + index + WAITING, colour, 0.24, 0.46);
    set(BROKEN + index + QUEUED, colour, 0.13);
  });
  return palette;
}

/** As the four bytes of an ImageData pixel. */
function blend(under: string, over: string, share: number): number {
  const channel = (colour: string, at: number) => Number.parseInt(colour.slice(at, at + 2), 16);
  const [red, green, blue] = [1, 3, 5].map((at) => channel(under, at) * (1 - share) + channel(over, at) * share);
  return (255 << 24) | (blue << 16) | (green << 8) | red;
}
