import type { Commands, DataSource } from "../sources/data-source";
import { ABORT_WARNING, abort, dump } from "./commands";
import type { ConnectionState } from "./connection";
import { button, type Child, h } from "./dom";
import { messageOf } from "./format";

const NO_SERVER =
  "This page cannot reach nbflight's server extension, so the buttons wait until the running cell ends. " +
  "To abort a hung cell, interrupt the kernel; that also writes a dump.";

/** The Dump and Abort buttons, with the confirmation and the outcome. */
export class Controls {
  private confirming = false;
  private readonly running = new Set<typeof dump>();
  private outcome: { text: string; failed: boolean } | null = null;

  constructor(
    private readonly source: DataSource,
    private readonly changed: () => void,
  ) {}

  buttons(connection: ConnectionState): Child {
    const { commands } = this.source;
    if (!commands || connection === "ended") return null;
    const [dumping, aborting] = [dump, abort].map((command) => this.running.has(command));
    return h(
      "div.controls",
      {},
      button(dumping ? "Dumping…" : "Dump", () => this.run(dump, commands), {
        disabled: dumping,
        title: "Write all ranks' records to one .nbflight file",
      }),
      button(aborting ? "Aborting…" : "Abort", () => this.confirm(!this.confirming), {
        disabled: aborting,
        "data-tone": "fault",
        title: "Dump, and then free every rank",
      }),
    );
  }

  notices(connection: ConnectionState): Child {
    const { commands, usesKernel } = this.source;
    const { outcome } = this;
    const dismiss = () => {
      this.outcome = null;
      this.changed();
    };
    return [
      this.confirming && commands && this.question(commands),
      outcome &&
        h(
          "div.notice",
          { "data-tone": outcome.failed && "warn" },
          h("span", {}, outcome.text),
          button("✕", dismiss, { "aria-label": "Dismiss", "data-quiet": true }),
        ),
      usesKernel && commands && connection !== "ended" && h("div.notice", {}, NO_SERVER),
    ];
  }

  private question(commands: Commands): Child {
    return h(
      "div.notice",
      { role: "alertdialog", "aria-label": "Abort the job?", "data-tone": "fault" },
      h("span", {}, h("b", {}, "Abort the job? "), ABORT_WARNING),
      button("Cancel", () => this.confirm(false)),
      button("Abort all ranks", () => this.run(abort, commands), { "data-tone": "fault", "data-solid": true }),
    );
  }

  private confirm(confirming: boolean): void {
    this.confirming = confirming;
    this.changed();
  }

  private async run(command: typeof dump, commands: Commands): Promise<void> {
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
