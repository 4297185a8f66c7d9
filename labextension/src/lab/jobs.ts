import type { JobList as Answer, JobOverview, UnrecordedJob } from "../data/messages";
import { pause } from "../sources/data-source";
import { request } from "../sources/server";
import { messageOf } from "../view/format";
import { outdated, urgency } from "../view/headline";

const POLL_MS = 1000;
const RETRY_MS = 5000;
const STALE_AFTER_MS = 5000;

/** This user's jobs, kept current: the running ones by urgency, and then those that have ended. */
export class JobList {
  jobs: JobOverview[] = [];
  unrecorded: UnrecordedJob[] = [];
  problem = "";
  private receivedAt = 0;
  private readonly watchers = new Set<() => void>();

  constructor() {
    void this.poll();
    setInterval(() => this.checkAge(), POLL_MS);
    document.addEventListener("visibilitychange", () => {
      this.checkAge();
      if (!document.hidden) void this.refresh();
    });
  }

  get running(): JobOverview[] {
    return this.jobs.filter(({ outcome }) => !outcome);
  }

  find(id: string): JobOverview | undefined {
    return this.jobs.find(({ job }) => job.id === id);
  }

  /** Returns what ends the watching. */
  watch(changed: () => void): () => void {
    this.watchers.add(changed);
    return () => this.watchers.delete(changed);
  }

  async refresh(): Promise<void> {
    const order = ({ outcome, headline }: JobOverview) => (outcome ? 100 : urgency(headline));
    try {
      const { jobs, unrecorded } = await request<Answer>("jobs");
      this.unrecorded = unrecorded;
      this.jobs = jobs.reverse().sort((a, b) => order(a) - order(b));
      this.problem = "";
      this.receivedAt = Date.now();
    } catch (error) {
      this.problem = `nbflight cannot list the jobs. ${messageOf(error)}`;
      this.outdate();
    }
    this.notify();
  }

  private checkAge(): void {
    if (Date.now() - this.receivedAt < STALE_AFTER_MS) return;
    this.outdate();
    this.notify();
  }

  private outdate(): void {
    for (const state of this.running) {
      if (state.headline.level !== "unknown") state.headline = outdated(state.headline, "Not current");
    }
  }

  private notify(): void {
    for (const changed of this.watchers) changed();
  }

  private async poll(): Promise<void> {
    for (;;) {
      if (!document.hidden) await this.refresh();
      await pause(this.problem ? RETRY_MS : POLL_MS);
    }
  }
}
