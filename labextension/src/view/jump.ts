/** Asking JupyterLab to show a line. It is an event because the widget and the extension are separate bundles. */

import type { Frame, Mark } from "../data/messages";

export const JUMP_EVENT = "nbflight-jump";
export const OPEN_FILE_EVENT = "nbflight-open-file";
export const JUMP_OFFERED = "data-nbflight-jumps";

export interface Jump {
  cellId: string;
  executionCount: number;
  line: number;
  source: string;
}

export function opener(from: Element, marks: Mark[], { cell, line, source }: Frame): (() => void) | undefined {
  if (cell === null || !document.body.hasAttribute(JUMP_OFFERED)) return undefined;
  return () => {
    const cellId = marks.findLast((mark) => mark.kind === "cell" && mark.number === cell)?.text ?? "";
    const detail: Jump = { cellId, executionCount: cell, line, source };
    from.dispatchEvent(new CustomEvent(JUMP_EVENT, { bubbles: true, detail }));
  };
}

/** What opens a recording in its own tab, given its absolute path. */
export function fileOpener(path: string): (() => void) | undefined {
  if (!document.body.hasAttribute(JUMP_OFFERED)) return undefined;
  return () => document.dispatchEvent(new CustomEvent(OPEN_FILE_EVENT, { detail: path }));
}

/** The index of a frame's line in a cell that may have been edited since: the nearest that begins alike, or -1. */
export function lineNow(lines: string[], { line, source }: Pick<Jump, "line" | "source">): number {
  const start = source.split(/\w{0,2}"?\*{3}/)[0].trim(); // What follows is masked.
  const alike = lines.flatMap((text, index) => (text.trim().startsWith(start) ? [index] : []));
  return alike.sort((a, b) => Math.abs(a + 1 - line) - Math.abs(b + 1 - line))[0] ?? -1;
}
