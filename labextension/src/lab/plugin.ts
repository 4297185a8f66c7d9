import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { IStatusBar } from "@jupyterlab/statusbar";
import styles from "../styles/lab.css";
import { h } from "../view/dom";
import { offerJumps } from "./cells";
import { addJobCommands } from "./commands";
import { addFileType } from "./files";
import { JobList } from "./jobs";
import { addOutputs } from "./outputs";
import { addJobPanels } from "./panels";
import { sidebar, statusItem } from "./summaries";

export const plugin: JupyterFrontEndPlugin<void> = {
  id: "nbflight:plugin",
  description: "Shows running distributed PyTorch jobs and .nbflight recordings.",
  autoStart: true,
  optional: [ICommandPalette, ILayoutRestorer, INotebookTracker, IStatusBar, IRenderMimeRegistry],
  activate(
    app: JupyterFrontEnd,
    palette: ICommandPalette | null,
    restorer: ILayoutRestorer | null,
    notebooks: INotebookTracker | null,
    statusBar: IStatusBar | null,
    renderers: IRenderMimeRegistry | null,
  ) {
    document.head.append(h("style", {}, styles));
    const jobs = new JobList();
    const panels = addJobPanels(app, restorer, jobs);
    const list = sidebar(jobs, panels.open);
    // Notebook 7's menu names a panel by its label. JupyterLab would write that along the sidebar's tab.
    if (app.name === "Jupyter Notebook") list.title.label = list.title.caption;
    app.shell.add(list, "left", { rank: 350 });
    restorer?.add(list, list.id);
    statusBar?.registerStatusItem(plugin.id, { item: statusItem(jobs, panels.open), align: "left", rank: 900 });
    for (const command of addJobCommands(app, jobs, panels)) palette?.addItem({ command, category: "nbflight" });
    addFileType(app, restorer);
    if (renderers) addOutputs(renderers, jobs);
    if (notebooks) offerJumps(app, notebooks);
  },
};
