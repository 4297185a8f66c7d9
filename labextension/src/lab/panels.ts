import type { ILayoutRestorer, JupyterFrontEnd } from "@jupyterlab/application";
import { WidgetTracker } from "@jupyterlab/apputils";
import { Widget } from "@lumino/widgets";
import type { JobSummary } from "../data/messages";
import type { DataSource } from "../sources/data-source";
import { jobSource } from "../sources/server";
import { View } from "../view/view";
import { icon } from "./icon";
import type { JobList } from "./jobs";

const OPEN = "nbflight:open-job";

/** The view, as a Lumino widget. */
export class Panel extends Widget {
  private view: View | null = null;

  constructor(private readonly source: DataSource) {
    super();
    this.addClass("nbf-panel");
    this.disposed.connect(() => this.view?.dispose());
    this.node.tabIndex = -1;
  }

  /** Show the source from its start, also if it is being shown already. */
  load(): void {
    this.view?.dispose();
    this.view = new View(this.node, this.source);
  }

  protected override onActivateRequest(): void {
    this.node.focus();
  }

  protected override onCloseRequest(): void {
    this.dispose();
  }
}

export type JobName = Pick<JobSummary, "id" | "label">;

export interface JobPanels {
  open(job: JobName): void;
  /** The job whose panel is in front. */
  current(): JobName | undefined;
}

/** A tab for each job that the user opens. They come back after a reload. */
export function addJobPanels(app: JupyterFrontEnd, restorer: ILayoutRestorer | null, list: JobList): JobPanels {
  const tracker = new WidgetTracker<Widget>({ namespace: "nbflight-jobs" });
  const jobs = new WeakMap<Widget, JobName>();
  const create = (job: JobName) => {
    const tab = new Panel(jobSource(job.id));
    const retitle = () => {
      const state = list.find(job.id);
      const note = state?.outcome?.how ?? (list.problem ? "not current" : state ? "live" : "ended");
      tab.title.label = tab.title.caption = `${job.label} (${note})`;
    };
    Object.assign(tab.title, { label: job.label, caption: job.label, icon, closable: true });
    if (list.find(job.id)) retitle();
    tab.disposed.connect(list.watch(retitle));
    tab.load();
    tab.id = `nbflight-job-${job.id}`;
    jobs.set(tab, job);
    void tracker.add(tab);
    // Notebook 7's main area holds only the notebook.
    const single = app.name === "Jupyter Notebook";
    app.shell.add(tab, single ? "right" : "main");
    return tab;
  };
  const open = ({ id, label }: JobName) => {
    const tab = tracker.find((widget) => jobs.get(widget)?.id === id) ?? create({ id, label });
    app.shell.activateById(tab.id);
  };
  app.commands.addCommand(OPEN, { execute: (job) => open(job as JobName) });
  void restorer?.restore(tracker, { command: OPEN, args: (tab) => ({ ...jobs.get(tab) }), name: (tab) => tab.id });
  return { open, current: () => (app.shell.currentWidget ? jobs.get(app.shell.currentWidget) : undefined) };
}
