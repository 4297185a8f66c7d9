/** The palette's commands. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Dialog, InputDialog, Notification, showDialog } from "@jupyterlab/apputils";
import type { RunningJob } from "../data/messages";
import { jobSource } from "../sources/server";
import { ABORT_WARNING, abort, dump } from "../view/commands";
import { messageOf } from "../view/format";
import type { JobList } from "./jobs";
import type { JobName, JobPanels } from "./panels";

export function addJobCommands(app: JupyterFrontEnd, list: JobList, panels: JobPanels): string[] {
  const add = (name: string, label: string, act: (job: RunningJob) => unknown) => {
    const execute = async () => {
      const job = await choose(list, panels.current(), name === "show");
      if (job) await act(job);
    };
    app.commands.addCommand(`nbflight:${name}`, { label, execute });
    return `nbflight:${name}`;
  };
  return [
    add("show", "nbflight: Show the Live View", panels.open),
    add("dump", "nbflight: Dump the Job", (job) => run(dump, job)),
    add("abort", "nbflight: Abort the Job…", async (job) => (await confirm(job)) && run(abort, job)),
  ];
}

/** The job whose tab is in front; if it has ended, none. With no such tab, the user is asked. */
async function choose(
  list: JobList,
  current: JobName | undefined,
  isHarmless: boolean,
): Promise<RunningJob | undefined> {
  await list.refresh();
  const { jobs, problem } = list;
  const candidates = current ? jobs.filter(({ id }) => id === current.id) : jobs;
  if (!candidates.length) {
    const none = current ? `${current.name} (${current.id}) has ended.` : "No job is running.";
    Notification.info(problem || none, { autoClose: 4000 });
    return undefined;
  }
  if (current || (isHarmless && jobs.length === 1)) return candidates[0];
  const items = jobs.map(({ id, name, status }) => `${name} (${id}, ${status})`);
  const { value } = await InputDialog.getItem({ title: "Which job?", items });
  return jobs[items.indexOf(value ?? "")];
}

async function confirm({ name, id }: RunningJob): Promise<boolean> {
  const { button } = await showDialog({
    title: `Abort ${name} (${id})?`,
    body: ABORT_WARNING,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: "Abort all ranks" })],
    defaultButton: 0,
  });
  return button.accept;
}

/** The outcome is a dialog, because a notification would cut a long path short. */
async function run(command: typeof dump, job: RunningJob): Promise<void> {
  const busy = Notification.emit("Waiting for the ranks…", "in-progress", { autoClose: false });
  const body = await command(jobSource(job.id).commands).catch(messageOf);
  Notification.dismiss(busy);
  await showDialog({ title: `${job.name} (${job.id})`, body, buttons: [Dialog.okButton()] });
}
