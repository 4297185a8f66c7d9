import type { RunningJob, RunningJobs } from "../data/messages";
import { pause } from "../sources/data-source";
import { request } from "../sources/server";
import { messageOf } from "../view/format";

const POLL_MS = 1500;
const RETRY_MS = 10_000;

/** This user's running jobs, kept current. */
export class JobList {
  jobs: RunningJob[] = [];
  problem = "";
  private readonly watchers: (() => void)[] = [];

  constructor() {
    void this.poll();
  }

  watch(changed: () => void): void {
    this.watchers.push(changed);
  }

  async refresh(): Promise<void> {
    try {
      const { jobs } = await request<RunningJobs>("jobs");
      this.jobs = jobs.reverse().sort((a, b) => Number(b.status === "fault") - Number(a.status === "fault"));
      this.problem = "";
    } catch (error) {
      this.jobs = [];
      this.problem = `nbflight's server extension cannot be reached. ${messageOf(error)}`;
    }
    for (const changed of this.watchers) changed();
  }

  private async poll(): Promise<void> {
    for (;;) {
      if (!document.hidden) await this.refresh();
      await pause(this.problem ? RETRY_MS : POLL_MS);
    }
  }
}
