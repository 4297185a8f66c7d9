/** The timeline's mouse, touch and keyboard. */

import type { Operation } from "../data/operation";
import type { Layout } from "./layout";
import { across, along, pick } from "./picking";
import type { Viewport } from "./viewport";

export const ZOOM_STEP = 1.6;
const PAN_STEP = 0.2;
const DRAG_AFTER = 4;

interface Target {
  canvas: HTMLCanvasElement;
  viewport: Viewport;
  layout: Layout | null;
  hover(point: [number, number] | null): void;
  changed(): void;
}

export function listen(target: Target): void {
  const on = <Name extends keyof HTMLElementEventMap>(
    name: Name,
    handle: (event: HTMLElementEventMap[Name], layout: Layout) => void,
  ) =>
    target.canvas.addEventListener(name, (event) => target.layout && handle(event, target.layout), { passive: false });
  let drag: { x: number; moved: boolean } | null = null;

  on("pointerdown", (event) => {
    if (event.button !== 0) return;
    drag = { x: event.clientX, moved: false };
    target.canvas.setPointerCapture(event.pointerId);
  });
  on("pointermove", (event, layout) => {
    if (!drag) return target.hover([event.offsetX, event.offsetY]);
    if (!drag.moved && Math.abs(event.clientX - drag.x) < DRAG_AFTER) return;
    target.viewport.pan((drag.x - event.clientX) / (layout.width - layout.gutter));
    drag = { x: event.clientX, moved: true };
    target.hover(null);
    target.changed();
  });
  on("pointerup", (event, layout) => {
    if (drag && !drag.moved) select(layout, pick(layout, event.offsetX, event.offsetY));
    drag = null;
  });
  on("pointercancel", () => {
    drag = null;
  });
  on("pointerleave", () => target.hover(null));
  on("dblclick", (event, layout) => {
    frame(target.viewport, pick(layout, event.offsetX, event.offsetY));
    target.changed();
  });
  on("wheel", (event, layout) => consume(target, event, wheel(target.viewport, event, layout)));
  on("keydown", (event, layout) => consume(target, event, key(target.viewport, event, layout)));
}

function consume(target: Target, event: Event, used: boolean): void {
  if (!used) return;
  event.preventDefault();
  event.stopPropagation();
  target.changed();
}

/** A plain wheel is left to scroll the page. A pinch arrives as a wheel with Ctrl. */
function wheel(viewport: Viewport, event: WheelEvent, layout: Layout): boolean {
  const { deltaX, deltaY } = event;
  if (event.ctrlKey || event.metaKey) {
    viewport.zoom(Math.exp(Math.max(-50, Math.min(deltaY, 50)) / 120), layout.time(event.offsetX));
  } else if (event.shiftKey || Math.abs(deltaX) > Math.abs(deltaY)) {
    viewport.pan((deltaX || deltaY) / layout.width);
  } else {
    return false;
  }
  return true;
}

function key(viewport: Viewport, event: KeyboardEvent, layout: Layout): boolean {
  const { selected } = layout.scene;
  const move = (operation: Operation | null) => {
    if (!operation) return;
    select(layout, operation);
    viewport.keepInSight(operation.begin);
  };
  const zoomIn = () => viewport.zoom(1 / ZOOM_STEP, selected?.begin);
  const zoomOut = () => viewport.zoom(ZOOM_STEP, selected?.begin);
  const action = {
    arrowleft: () => move(along(layout, -1)),
    arrowright: () => move(along(layout, 1)),
    arrowup: () => move(across(layout, -1)),
    arrowdown: () => move(across(layout, 1)),
    w: zoomIn,
    "+": zoomIn,
    s: zoomOut,
    "-": zoomOut,
    a: () => viewport.pan(-PAN_STEP),
    d: () => viewport.pan(PAN_STEP),
    f: () => frame(viewport, selected),
    "0": () => viewport.fit(),
    " ": () => viewport.follow(!viewport.following),
    escape: () => select(layout, null),
  }[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return false;
  action();
  return true;
}

function frame(viewport: Viewport, operation: Operation | null): void {
  if (operation) viewport.frame(operation.begin, operation.end, 3);
  else viewport.fit();
}

function select({ scene }: Layout, operation: Operation | null): void {
  scene.actions.choose({
    selected: operation && [operation.rank, operation.id],
    anchor: operation?.match ?? null,
  });
}
