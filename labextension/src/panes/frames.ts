import type { Frame } from "../data/messages";
import { type Child, h } from "../view/dom";
import { count } from "../view/format";
import type { Scene } from "../view/scene";

/** "cell 5, line 12", as a link where JupyterLab can go there. */
export function placeOf({ actions }: Scene, frame: Frame): Child {
  return linkTo(frame, actions.opener(frame));
}

export function linkTo(frame: Frame, onclick: (() => void) | undefined): Child {
  if (onclick) return h("button.link", { onclick, title: "Go to this line" }, frame.place);
  return h("span.place", { title: frame.file }, frame.place);
}

/** Innermost first. Runs of library frames are folded, so that the user's own lines stand out. */
export function stackOf(scene: Scene, stack: Frame[]): Child {
  const line = (frame: Frame) =>
    h(
      "div.frame",
      { "data-user": frame.user },
      h("div", {}, placeOf(scene, frame), h("span.faint", {}, ` in ${frame.function}`)),
      frame.source && h("code", {}, frame.source),
    );
  if (!stack.some((frame) => frame.user)) return h("div.stack", {}, stack.map(line));
  const runs: Frame[][] = [];
  for (const frame of stack) {
    if (runs.at(-1)?.[0].user === frame.user) runs.at(-1)?.push(frame);
    else runs.push([frame]);
  }
  const folded = (run: Frame[]) =>
    h("details", {}, h("summary", {}, `${count(run.length, "library frame")}: ${run.at(-1)?.function}`), run.map(line));
  return h(
    "div.stack",
    {},
    runs.map((run) => (run[0].user ? run.map(line) : folded(run))),
  );
}
