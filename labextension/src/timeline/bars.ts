/** The bars, written straight into pixels: a `fillRect` for each is far too slow for a large job. */

import { FAMILIES } from "../data/families";
import type { Theme } from "../view/theme";
import { BAR_LENGTH, BEGIN, END, FAMILY_BITS, IS_BROKEN, IS_QUEUED, LOOK, READY } from "./bar-fields";
import type { Layout, Row } from "./layout";
import { BACKGROUND, BROKEN, CULPRIT_ROW, FIRST_FAMILY, QUEUED, STRIPE, WAITING } from "./palette";
import { MAX_TRACKS } from "./tracks";

const HATCH_PERIOD = 6;

/** The second half of the palette has the colours of the hatching's strokes. */
const HATCH = 64;
const INDICES = Int32Array.from({ length: HATCH }, (_, shade) => shade);
const THINNEST_HATCHED = 5;

export class Bars {
  private image = new ImageData(1, 1);
  private pixels = new Int32Array(0);
  /** One line of palette indices for each track of the row being drawn. */
  private lines = new Int32Array(0);

  paint(context: CanvasRenderingContext2D, layout: Layout, ratio: number): void {
    const { width, height } = context.canvas;
    if (this.image.width !== width || this.image.height !== height) {
      this.image = new ImageData(width, height);
      this.pixels = new Int32Array(this.image.data.buffer);
      this.lines = new Int32Array(width * MAX_TRACKS);
    }
    const palette = makePalette(layout.scene.theme);
    this.pixels.fill(palette[BACKGROUND]);
    layout.rows.forEach((row, index) => {
      const rowColour = row.role === "culprit" ? CULPRIT_ROW : index % 2 && row.padding ? STRIPE : BACKGROUND;
      const top = Math.round(row.top * ratio);
      const bottom = Math.round((row.top + row.height) * ratio);
      if (rowColour !== BACKGROUND) this.pixels.fill(palette[rowColour], top * width, bottom * width);
      if (row.height >= THINNEST_HATCHED) {
        this.lines.fill(rowColour, 0, width * row.tracks);
        drawRow(row, layout, ratio, this.lines, width, INDICES);
        for (let track = 0; track < row.tracks; track++) this.hatch(row, track, palette, ratio);
      } else if (bottom > top) {
        drawRow(row, layout, ratio, this.pixels.subarray(top * width), width, palette);
        this.repeat(top, 1, bottom);
      }
    });
    context.putImageData(this.image, 0, 0);
  }

  private hatch(row: Row, track: number, palette: Int32Array, ratio: number): void {
    const { pixels, lines } = this;
    const { width } = this.image;
    const pitch = (row.height - 2 * row.padding) / row.tracks;
    const edge = row.top + row.padding + track * pitch;
    const [top, bottom, period] = [edge, edge + pitch - 1, HATCH_PERIOD].map((length) => Math.round(length * ratio));
    for (let y = top; y < Math.min(top + period, bottom); y++) {
      for (let x = 0, phase = y % period; x < width; x++, phase = phase + 1 < period ? phase + 1 : 0) {
        pixels[y * width + x] = palette[lines[track * width + x] + (3 * phase < period ? HATCH : 0)];
      }
    }
    this.repeat(top, period, bottom);
  }

  /** Continue the first `period` lines of pixels downwards. */
  private repeat(top: number, period: number, bottom: number): void {
    const { width } = this.image;
    for (let y = top + period; y < bottom; y++) {
      this.pixels.copyWithin(y * width, (y - period) * width, (y - period + 1) * width);
    }
  }
}

/** Write a row's bars into one line of `out` for each track, as `colours[shade]`. This is the hot loop. */
function drawRow(row: Row, layout: Layout, ratio: number, out: Int32Array, width: number, colours: Int32Array): void {
  const { history, tracks, bars, trackOfBar } = row;
  const { length } = history;
  const { now, choices } = layout.scene;
  const filtered = choices.group !== null || choices.op !== null;
  const scale = layout.scale * ratio;
  const left = Math.round(layout.gutter * ratio) | 0;
  const zero = left - layout.start * scale;
  const right = zero + Math.min(now, layout.end) * scale;
  const thinnest = row.padding ? Math.round(2 * ratio) | 0 : 1;
  for (let index = 0, at = 0; index < length; index++, at += BAR_LENGTH) {
    const began = zero + bars[at + BEGIN] * scale;
    const ended = zero + bars[at + END] * scale;
    if (ended < left || began > right || (filtered && !layout.shows(history, index))) continue;
    const look = bars[at + LOOK] | 0;
    const shade = look & IS_BROKEN && bars[at + END] <= now ? BROKEN : FIRST_FAMILY + (look & FAMILY_BITS);
    const line = tracks === 1 ? 0 : Math.min(trackOfBar[index], tracks - 1) * width;
    let x = began > left ? began | 0 : left;
    let to = ended < right ? ended | 0 : right | 0;
    if (to - x > thinnest) {
      if (to - x > 4 * thinnest) to--; // A gap separates it from the next bar.
      const ready = zero + bars[at + READY] * scale;
      const split = ready < to ? (ready > x ? ready | 0 : x) : to;
      const pale = colours[shade + (look & IS_QUEUED ? QUEUED : WAITING)];
      for (; x < split; x++) out[line + x] = pale;
    } else {
      to = Math.min(x + thinnest, width);
    }
    const solid = colours[shade];
    for (; x < to; x++) out[line + x] = solid;
  }
}

function makePalette(theme: Theme): Int32Array {
  const palette = new Int32Array(2 * HATCH);
  const set = (shade: number, colour: string, share: number, strokeShare = share) => {
    palette[shade] = blend(theme.background, colour, share);
    palette[shade + HATCH] = blend(theme.background, colour, strokeShare);
  };
  set(BACKGROUND, theme.background, 1);
  set(STRIPE, theme.stripe, 1);
  set(CULPRIT_ROW, theme.fault, 0.1);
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
