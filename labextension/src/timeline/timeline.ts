import { FAMILIES, familyOf } from "../data/families";
import { type Operation, userFrame } from "../data/operation";
import { stateOf } from "../panes/details";
import { button, type Child, h, patch } from "../view/dom";
import { argumentsOf, duration, NOTHING_PASSES, numbered } from "../view/format";
import type { Scene } from "../view/scene";
import { describeMark, paintAxis, visibleMarks } from "./axis";
import { Bars } from "./bars";
import { listen, ZOOM_STEP } from "./gestures";
import { AXIS_HEIGHT, Layout } from "./layout";
import { FONT, paintOverlay } from "./overlay";
import { pick } from "./picking";
import { Viewport } from "./viewport";

const HINT = "Drag or A/D to pan · Ctrl+wheel or W/S to zoom · arrows to select";

/** A row of bars for each rank, with its axis, tooltip and legend. */
export class Timeline {
  readonly canvas = h("canvas", { tabindex: 0, role: "application", "aria-label": `Timeline. ${HINT}` });
  private readonly tooltip = h("div.tooltip", { role: "tooltip", hidden: true });
  private readonly legend = h("div.legend");
  readonly element = h("div.timeline", {}, this.canvas, this.tooltip, this.legend);
  readonly viewport = new Viewport();
  layout: Layout | null = null;
  private readonly bars = new Bars();
  private pointer: [number, number] | null = null;

  constructor(readonly changed: () => void) {
    listen(this);
  }

  buttons({ store }: Scene): Child {
    const { viewport } = this;
    const control = (label: string, title: string, act: () => void) =>
      button(
        label,
        () => {
          act();
          this.changed();
        },
        { title, "aria-label": label.length === 1 && title },
      );
    return [
      control("−", "Zoom out", () => viewport.zoom(ZOOM_STEP)),
      control("+", "Zoom in", () => viewport.zoom(1 / ZOOM_STEP, this.layout?.scene.selected?.begin)),
      control("Fit", "Undo zooming and panning (0)", () => viewport.fit()),
      store.live &&
        control(viewport.following ? "❚❚ Pause" : "▶ Follow", "Move with the job, or stay put (space)", () =>
          viewport.follow(!viewport.following),
        ),
    ];
  }

  show(scene: Scene, width: number): void {
    const context = this.canvas.getContext("2d", { alpha: false });
    if (!context || width < 60) return;
    this.viewport.track(scene.store, scene.choices.at);
    const layout = new Layout(scene, width, this.viewport);
    this.layout = layout;
    const ratio = Math.min(devicePixelRatio, 2);
    this.resize(layout, ratio);
    this.bars.paint(context, layout, ratio);
    context.setTransform(ratio, 0, 0, ratio, 0, 0);
    context.font = FONT;
    context.textBaseline = "middle";
    paintAxis(context, layout);
    paintOverlay(context, layout);
    patch(this.legend, layout.rows.length ? legend(scene, this.viewport) : NOTHING_PASSES);
    this.hover(this.pointer);
  }

  hover(pointer: [number, number] | null): void {
    this.pointer = pointer;
    const content = pointer && this.layout && explain(this.layout, ...pointer);
    this.tooltip.hidden = !content;
    this.canvas.style.cursor = content ? "pointer" : "";
    if (!content || !pointer || !this.layout) return;
    patch(this.tooltip, content);
    const [x, y] = pointer;
    const { offsetWidth, offsetHeight } = this.tooltip;
    const below = y + 16 + offsetHeight < this.layout.height;
    this.tooltip.style.left = `${Math.max(0, Math.min(x + 12, this.layout.width - offsetWidth - 4))}px`;
    this.tooltip.style.top = `${below ? y + 16 : y - offsetHeight - 10}px`;
  }

  private resize(layout: Layout, ratio: number): void {
    const [width, height] = [layout.width, layout.height].map((length) => Math.round(length * ratio));
    if (this.canvas.width === width && this.canvas.height === height) return;
    Object.assign(this.canvas, { width, height });
    this.canvas.style.height = `${layout.height}px`;
  }
}

function explain(layout: Layout, x: number, y: number): Child {
  if (y >= AXIS_HEIGHT) {
    const operation = pick(layout, x, y);
    return operation && summary(operation);
  }
  const near = visibleMarks(layout).filter(([, at]) => x - at > -8 && x - at < 40);
  const { marks } = layout.scene.store.sections;
  return near.length > 0 && near.slice(-4).map(([mark]) => h("div", {}, describeMark(mark, marks)));
}

function summary(operation: Operation): Child {
  const { signature, seq, rank, group, waited, transfer } = operation;
  const frame = userFrame(operation.stack);
  return [
    h("div", {}, h("b", {}, numbered(signature.op, seq)), ` on rank ${rank}, ${group.label}`),
    h("div.mono", {}, argumentsOf(signature)),
    h("div", {}, `${stateOf(operation)} · waited ${duration(waited)} · transfer ${duration(transfer)}`),
    frame && h("div.faint", {}, frame.place),
  ];
}

function legend({ store }: Scene, viewport: Viewport): Child {
  const used = [...new Set([...store.ops].map(familyOf))].sort((a, b) => a - b);
  const item = (label: string, attributes: Record<string, string>) => h("span", {}, h("i.swatch", attributes), label);
  return [
    used.map((family) => item(FAMILIES[family].name, { style: `--colour: ${FAMILIES[family].colour}` })),
    item("failed or aborted", { "data-look": "broken" }),
    store.histories.some((history) => history.length > 0 && history.isQueued(history.length - 1)) &&
      item("queued", { "data-look": "queued" }),
    item("waiting for peers", { "data-look": "waiting" }),
    item("transfer", {}),
    h("span.hint", {}, h("span.span", {}, `${duration(viewport.span)} shown`), h("span.keys", {}, ` · ${HINT}`)),
  ];
}
