/** Going from a stack frame to its cell and line. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Notification } from "@jupyterlab/apputils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { JUMP_EVENT, JUMP_OFFERED, type Jump, lineNow } from "../view/jump";

export function offerJumps(app: JupyterFrontEnd, notebooks: INotebookTracker): void {
  document.body.setAttribute(JUMP_OFFERED, "");
  document.addEventListener(JUMP_EVENT, (event) => {
    const jump = (event as CustomEvent<Jump>).detail;
    const around = notebooks.find(({ node }) => node.contains(event.target as Node));
    // A copy of a notebook has the same cell ids, so the likeliest notebooks are tried first.
    const holds = (panel: NotebookPanel | null | undefined) => panel && indexOf(panel, jump) >= 0;
    const panel = [around, notebooks.currentWidget].find(holds) ?? notebooks.find((other) => Boolean(holds(other)));
    if (panel) {
      app.shell.activateById(panel.id);
      void show(panel, indexOf(panel, jump), jump);
    } else {
      Notification.info(`Cell ${jump.executionCount} is in no open notebook.`, { autoClose: 4000 });
    }
  });
}

/** Finds the cell by its id. Without one, both the execution count and the line's unmasked start must match. */
function indexOf({ content }: NotebookPanel, { cellId, executionCount, line, source }: Jump): number {
  return content.widgets.findIndex(({ model }) => {
    if (cellId) return model.id === cellId;
    const isSameRun = "executionCount" in model && model.executionCount === executionCount;
    return isSameRun && lineNow(model.sharedModel.getSource().split("\n"), { line, source }) >= 0;
  });
}

async function show({ content }: NotebookPanel, index: number, jump: Jump): Promise<void> {
  const cell = content.widgets[index];
  content.deselectAll();
  content.activeCellIndex = index;
  cell.inputHidden = false;
  await content.scrollToItem(index, "smart").catch(() => undefined); // Refused when another scroll overtakes it.
  await cell.ready;
  content.mode = "edit";
  const { editor } = cell;
  if (!editor) return;
  const lines = cell.model.sharedModel.getSource().split("\n");
  const line = lineNow(lines, jump);
  if (line < 0) Notification.info("That line has been changed or removed since the cell ran.", { autoClose: 4000 });
  const at = line < 0 ? Math.min(jump.line, lines.length) - 1 : line;
  const [start, end] = [line < 0 ? 0 : lines[at].length, 0].map((column) => ({ line: at, column }));
  editor.focus();
  editor.setSelection({ start, end });
  editor.revealPosition(end);
}
