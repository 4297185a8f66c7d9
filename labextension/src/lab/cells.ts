/** Going from a stack frame to its cell and line. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Notification } from "@jupyterlab/apputils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { JUMP_EVENT, JUMP_OFFERED, type Jump } from "../view/jump";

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
      void show(panel, indexOf(panel, jump), jump.line);
    } else {
      Notification.info(`Cell ${jump.executionCount} is in no open notebook.`, { autoClose: 4000 });
    }
  });
}

/** Finds the cell by its id. Without one, both the execution count and the line's unmasked start must match. */
function indexOf({ content }: NotebookPanel, { cellId, executionCount, line, source }: Jump): number {
  return content.widgets.findIndex(({ model }) => {
    if (cellId) return model.id === cellId;
    const text = model.sharedModel.getSource().split("\n")[line - 1];
    const start = source.split(/"?\*{3}/)[0].trim();
    return "executionCount" in model && model.executionCount === executionCount && !!text?.trim().startsWith(start);
  });
}

async function show({ content }: NotebookPanel, index: number, line: number): Promise<void> {
  const cell = content.widgets[index];
  content.deselectAll();
  content.activeCellIndex = index;
  cell.inputHidden = false;
  await content.scrollToItem(index, "smart").catch(() => undefined); // Refused when another scroll overtakes it.
  await cell.ready;
  content.mode = "edit";
  const { editor } = cell;
  if (!editor) return;
  const position = { line: Math.max(0, Math.min(line, editor.lineCount) - 1), column: 0 };
  editor.setCursorPosition(position);
  editor.focus();
}
