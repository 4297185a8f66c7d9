import type { DataListener } from "../sources/data-source";
import { type Child, h } from "./dom";

export type ConnectionState = "connecting" | "live" | "recorded" | "stale" | "lost" | "ended";

const STALE_AFTER_S = 4;

/** Whether what is shown can be trusted to be current. */
export class Connection {
  state: ConnectionState = "connecting";
  private message = "";
  private silentSeconds = 0;

  constructor(
    listener: DataListener,
    private readonly changed: () => void,
  ) {
    // A view that is out of sight does not poll, so that silence does not count.
    const timer = setInterval(() => listener.visible && this.tick(), 1000);
    listener.signal.addEventListener("abort", () => clearInterval(timer));
  }

  received(live: boolean): void {
    this.silentSeconds = 0;
    this.enter(live ? "live" : "recorded");
  }

  lose(message: string): void {
    this.message = message;
    this.enter("lost");
  }

  end(): void {
    this.enter("ended");
  }

  notice(): Child {
    const text = {
      connecting: "Waiting for data…",
      live: "",
      recorded: "",
      stale: `No update from the job for ${this.silentSeconds} s. What you see is stale.`,
      lost: this.message,
      ended: "This job has ended. What you see is the last update from it.",
    }[this.state];
    return text && h("div.notice", { "data-tone": ["stale", "lost"].includes(this.state) && "warn" }, text);
  }

  private tick(): void {
    if (this.state !== "live" && this.state !== "stale") return;
    if (++this.silentSeconds >= STALE_AFTER_S) this.enter("stale");
  }

  private enter(state: ConnectionState): void {
    this.state = state;
    this.changed();
  }
}
