/** The sidebar and the status bar item. */

import { Notification } from "@jupyterlab/apputils";
import { Widget } from "@lumino/widgets";
import type { DumpResult, JobOverview, JobSummary, UnrecordedJob } from "../data/messages";
import { request } from "../sources/server";
import { type Child, h, patch } from "../view/dom";
import { count, messageOf } from "../view/format";
import { badgeOf, toneOf } from "../view/headline";
import { OPEN_FILE_EVENT } from "../view/jump";
import { icon } from "./icon";
import type { JobList } from "./jobs";

const NO_JOBS = "No job is running. Start one with %flight start in a notebook, or nbflight exec in a terminal.";
/** How long the status bar goes on showing a job that has ended in a fault. */
const RECENT_MS = 120_000;

export function sidebar(list: JobList, open: (job: JobSummary) => void): Widget {
  const entry = ({ job, headline }: JobOverview) =>
    h(
      "button.job",
      { "data-key": job.id, ...look({ headline }), onclick: () => open(job), title: "Open its view" },
      h("b", {}, job.label),
      h("span", {}, h("span.status", {}, badgeOf(headline)), ` · ${count(job.world_size, "rank")} · ${job.id}`),
      headline.level !== "healthy" && h("span", {}, headline.text),
    );
  const scanning = new Set<number>();
  const scan = async (pid: number) => {
    if (scanning.has(pid)) return;
    scanning.add(pid);
    void list.refresh();
    await request<DumpResult>(`scan/${pid}`, {}).then(
      ({ path }) => document.dispatchEvent(new CustomEvent(OPEN_FILE_EVENT, { detail: path })),
      (error) => Notification.error(messageOf(error), { autoClose: false }),
    );
    scanning.delete(pid);
  };
  const offer = ({ name, pids }: UnrecordedJob) =>
    h(
      "button.job",
      { "data-key": pids[0], onclick: () => void scan(pids[0]), title: "Sample their stacks. The job is only read." },
      h("b", {}, name),
      h("span", {}, `Not recorded · ${count(pids.length, "rank")} · process ${pids[0]}`),
      h("span", {}, scanning.has(pids[0]) ? "Scanning…" : "Click to scan where they are."),
    );
  const widget = showing(list, "nbf-sidebar", () => [
    h("h2", {}, "nbflight jobs"),
    h("p", { hidden: !list.problem && list.running.length + list.unrecorded.length > 0 }, list.problem || NO_JOBS),
    h("div", {}, list.jobs.map(entry)),
    h("div", {}, list.unrecorded.map(offer)),
  ]);
  widget.id = "nbflight-jobs";
  widget.title.icon = icon;
  widget.title.caption = "nbflight jobs";
  return widget;
}

/** It speaks for the most urgent job. */
export function statusItem(list: JobList, open: (job: JobSummary) => void): Widget {
  return showing(list, "nbf-status-item", () => {
    const { running } = list;
    const hasJustFailed = ({ outcome, headline }: JobOverview) =>
      outcome && headline.level === "fault" && Date.now() - outcome.time_ns / 1e6 < RECENT_MS;
    const state = running[0] ?? list.jobs.find(hasJustFailed);
    if (!state) return null;
    const { job, headline, outcome } = state;
    const size = running.length > 1 ? count(running.length, "job") : count(job.world_size, "rank");
    const name = running.length > 1 || outcome ? `${job.label}: ` : "";
    const text = {
      good: `nbflight: ${size}`,
      none: `nbflight: ${size} · ${badgeOf(headline)}`,
    }[toneOf(headline)];
    return h(
      "button",
      { ...look(state), title: `${job.label}: ${headline.text}`, onclick: () => open(job) },
      text ?? `${outcome ? badgeOf(headline) : badgeOf(headline).charAt(0)} ${name}${headline.text}`,
    );
  });
}

function look({ headline }: Pick<JobOverview, "headline">): Record<string, string> {
  return { "data-status": headline.level, "data-tone": toneOf(headline) };
}

function showing(list: JobList, className: string, content: () => Child): Widget {
  const widget = new Widget();
  widget.addClass(className);
  list.watch(() => patch(widget.node, content()));
  return widget;
}
