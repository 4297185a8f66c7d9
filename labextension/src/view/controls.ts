import type { JobOverview } from "../data/messages";
import { sentence } from "../panes/finding";
import type { Commands, DataSource } from "../sources/data-source";
import { abort, dismiss, dump } from "./commands";
import { button, type Child, h } from "./dom";
import { messageOf } from "./format";

type Command = typeof dump;

const NO_SERVER =
  "Meanwhile the buttons wait until the running cell ends. " +
  "To abort a hung cell, interrupt the kernel; that also writes a dump.";

/** The Dump and Abort buttons, with the confirmation and the outcome. */
export class Controls {
  /** The running job that they act on, or null if there is none. */
  private job: JobOverview | null = null;
  private confirming = false;
  private readonly running = new Set<Command>();
  private outcome: { text: string; failed: boolean } | null = null;

  constructor(
    private readonly source: Pick<DataSource, "commands" | "whyNotServed">,
    private readonly root: HTMLElement,
    private readonly changed: () => void,
  ) {
    root.addEventListener("keydown", ({ key }) => key === "Escape" && this.confirming && this.confirm(false));
  }

  /** What was said of an earlier fault goes when a new one comes, and the question goes with its job. */
  follow(job: JobOverview | null): void {
    const isFault = (state: JobOverview | null) => state?.headline.level === "fault";
    const hasChanged = this.job !== null && job !== null && !job.outcome;
    if (hasChanged && isFault(job) && !isFault(this.job)) this.outcome = null;
    if (hasChanged && this.job?.headline.level === "attention" && job.headline.level === "healthy") this.outcome = null;
    this.job = job && !job.outcome ? job : null;
    this.confirming &&= this.job !== null;
  }

  get dismiss(): (() => void) | undefined {
    const { commands } = this.source;
    return commands && (() => void this.run(dismiss, commands));
  }

  buttons(): Child {
    const { commands } = this.source;
    if (!commands || !this.job) return null;
    const dumping = this.running.has(dump);
    const aborting = this.running.has(abort);
    // They are not `disabled`, which would take the focus away.
    return h(
      "div.controls",
      {},
      button(dumping ? "Dumping…" : "Dump", (event) => event.detail < 2 && void this.run(dump, commands), {
        "aria-disabled": `${dumping}`,
        title: "Write all ranks' records to one .nbflight file",
      }),
      button(aborting ? "Aborting…" : "Abort", (event) => event.detail < 2 && !aborting && this.confirm(true), {
        "aria-disabled": `${aborting}`,
        "data-tone": "fault",
        "data-abort": true,
        title: this.job.job.abort_effect,
      }),
    );
  }

  notices(): Child {
    const { commands, whyNotServed } = this.source;
    const { outcome, job } = this;
    const close = () => {
      this.outcome = null;
      this.changed();
    };
    return [
      this.confirming && commands && job && this.question(commands, job),
      outcome?.text &&
        h(
          "div.notice",
          { "data-tone": outcome.failed && "warn" },
          h("span", {}, outcome.text),
          button("✕", close, { "aria-label": "Close", "data-quiet": true }),
        ),
      whyNotServed && job && h("div.notice", {}, h("span", {}, sentence(whyNotServed), " ", NO_SERVER)),
    ];
  }

  private question(commands: Commands, { job }: JobOverview): Child {
    return h(
      "div.notice",
      { role: "alertdialog", "aria-label": "Abort the job?", "data-tone": "fault" },
      h("span", {}, h("b", {}, `Abort ${job.label} (${job.id})? `), job.abort_effect),
      button("Cancel", () => this.confirm(false)),
      button("Abort all ranks", () => void this.run(abort, commands), { "data-tone": "fault", "data-solid": true }),
    );
  }

  private confirm(confirming: boolean): void {
    if (this.confirming || confirming) this.root.querySelector<HTMLElement>("[data-abort]")?.focus();
    this.confirming = confirming;
    this.changed();
  }

  private async run(command: Command, commands: Commands): Promise<void> {
    if (this.running.has(command)) return;
    this.running.add(command);
    this.outcome = null;
    this.confirm(false);
    this.outcome = await command(commands).then(
      (text) => ({ text, failed: false }),
      (error) => ({ text: messageOf(error), failed: true }),
    );
    this.running.delete(command);
    this.changed();
  }
}
