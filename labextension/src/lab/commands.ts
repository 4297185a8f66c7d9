/** The palette's commands. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Dialog, InputDialog, Notification, showDialog } from "@jupyterlab/apputils";
import type { JobSummary } from "../data/messages";
import { jobSource } from "../sources/server";
import { abort, dump } from "../view/commands";
import { messageOf } from "../view/format";
import type { JobList } from "./jobs";
import type { JobName, JobPanels } from "./panels";

export function addJobCommands(app: JupyterFrontEnd, list: JobList, panels: JobPanels): string[] {
  const add = (name: string, label: string, act: (job: JobSummary) => unknown) => {
    const execute = async () => {
      const job = await choose(list, panels.current(), name === "show");
      if (job) await act(job);
    };
    app.commands.addCommand(`nbflight:${name}`, { label, execute });
    return `nbflight:${name}`;
  };
  return [
    add("show", "nbflight: Show the Live View", panels.open),
    add("dump", "nbflight: Dump the Job", (job) => run(dump, job, list)),
    add("abort", "nbflight: Abort the Job…", async (job) => (await confirm(job, list)) && run(abort, job, list)),
  ];
}

/** The job whose tab is in front; if it has ended, none. With no such tab, the user is asked. */
async function choose(
  list: JobList,
  current: JobName | undefined,
  isHarmless: boolean,
): Promise<JobSummary | undefined> {
  await list.refresh();
  const { running, problem } = list;
  const candidates = current ? running.filter(({ job }) => job.id === current.id) : running;
  if (!candidates.length || problem) {
    const none = current ? `${current.label} (${current.id}) has ended.` : "No job is running.";
    Notification.info(problem || none, { autoClose: 4000 });
    return undefined;
  }
  if (current || (isHarmless && running.length === 1)) return candidates[0].job;
  const items = running.map(({ job, headline }) => `${job.label} (${job.id}, ${headline.label.toLowerCase()})`);
  const { value } = await InputDialog.getItem({ title: "Which job?", items });
  return running[items.indexOf(value ?? "")]?.job;
}

/** The question goes when its job ends. */
async function confirm({ label, id, abort_effect }: JobSummary, list: JobList): Promise<boolean> {
  const dialog = new Dialog({
    title: `Abort ${label} (${id})?`,
    body: abort_effect,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: "Abort all ranks" })],
    defaultButton: 0,
  });
  const stopWatching = list.watch(() => list.find(id)?.outcome !== null && dialog.reject());
  const { button } = await dialog.launch();
  stopWatching();
  return button.accept;
}

/** The outcome is a dialog, because a notification would cut a long path short. */
async function run(command: typeof dump, job: JobSummary, list: JobList): Promise<void> {
  const busy = Notification.emit("Waiting for the ranks…", "in-progress", { autoClose: false });
  const body = await command(jobSource(job.id).commands).catch(messageOf);
  Notification.dismiss(busy);
  void list.refresh();
  await showDialog({ title: `${job.label} (${job.id})`, body, buttons: [Dialog.okButton()] });
}
