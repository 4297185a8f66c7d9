/** The sidebar and the status bar item. */

import { Widget } from "@lumino/widgets";
import type { RunningJob } from "../data/messages";
import { type Child, h, patch } from "../view/dom";
import { count } from "../view/format";
import { icon } from "./icon";
import type { JobList } from "./jobs";

const STATUS_WORDS: Record<string, string> = {
  healthy: "✓ healthy",
  fault: "▲ fault",
  inconclusive: "? inconclusive",
  unknown: "no answer",
};
const NO_JOBS = "No job is running. Start one with %flight start in a notebook, or nbflight run in a terminal.";

export function sidebar(list: JobList, open: (job: RunningJob) => void): Widget {
  const entry = (job: RunningJob) =>
    h(
      "button.job",
      { "data-status": job.status, onclick: () => open(job), title: "Open the live view" },
      h("b", {}, job.name),
      h("span", {}, h("span.status", {}, STATUS_WORDS[job.status]), ` · ${count(job.ranks, "rank")} · ${job.id}`),
      job.finding && h("span", {}, job.finding),
    );
  const widget = showing(list, "nbf-sidebar", () => [
    h("h2", {}, "nbflight jobs"),
    list.jobs.length ? list.jobs.map(entry) : h("p", {}, list.problem || NO_JOBS),
  ]);
  widget.id = "nbflight-jobs";
  widget.title.icon = icon;
  widget.title.caption = "nbflight jobs";
  return widget;
}

/** It speaks for the first job, and those with a fault come first. */
export function statusItem(list: JobList, open: (job: RunningJob) => void): Widget {
  return showing(list, "nbf-status-item", () => {
    const [job] = list.jobs;
    if (!job) return null;
    const size = list.jobs.length > 1 ? count(list.jobs.length, "job") : count(job.ranks, "rank");
    const unhealthy = list.jobs.find(({ status }) => status !== "healthy");
    const overview = unhealthy ? `${size} · ${STATUS_WORDS[unhealthy.status]}` : size;
    return h(
      "button",
      {
        "data-status": job.finding && job.status !== "fault" ? "finding" : job.status,
        title: job.finding || job.name,
        onclick: () => open(job),
      },
      job.finding ? `${job.status === "fault" ? "▲" : "△"} ${job.finding}` : `nbflight: ${overview}`,
    );
  });
}

function showing(list: JobList, className: string, content: () => Child): Widget {
  const widget = new Widget();
  widget.addClass(className);
  list.watch(() => patch(widget.node, content()));
  return widget;
}
