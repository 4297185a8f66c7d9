import type { DataListener } from "../sources/data-source";
import { type Child, h } from "./dom";

export type ConnectionState = "connecting" | "live" | "recorded" | "stale" | "lost" | "ended";

const STALE_AFTER_S = 4;

/** Whether what is shown can be trusted to be current. */
export class Connection {
  state: ConnectionState = "connecting";
  private message = "";
  private receivedAt = 0;

  constructor(
    listener: DataListener,
    private readonly changed: () => void,
  ) {
    const timer = setInterval(() => this.check(), 1000);
    listener.signal.addEventListener("abort", () => clearInterval(timer));
  }

  received(live: boolean): void {
    this.receivedAt = Date.now();
    this.enter(live ? "live" : "recorded");
  }

  lose(message: string): void {
    this.message = message;
    this.enter("lost");
  }

  end(): void {
    if (this.state !== "recorded") this.enter("ended");
  }

  notice(hasOutcome: boolean): Child {
    const text = {
      connecting: "Waiting for data…",
      live: "",
      recorded: hasOutcome ? "This job has ended. What you see is its final state." : "",
      stale: `No update from the job for ${this.silentSeconds} s. What you see is stale.`,
      lost: this.message,
      ended: "This job has ended, and this server does not know how. What you see is from before its end.",
    }[this.state];
    return text && h("div.notice", { "data-tone": ["stale", "lost"].includes(this.state) && "warn" }, text);
  }

  /** A view that is out of sight does not poll, so it too is stale until its next update. */
  check(): void {
    const isPolling = this.state === "live" || this.state === "stale";
    if (isPolling && this.silentSeconds >= STALE_AFTER_S) this.enter("stale");
  }

  private get silentSeconds(): number {
    return Math.floor((Date.now() - this.receivedAt) / 1000);
  }

  private enter(state: ConnectionState): void {
    this.state = state;
    this.changed();
  }
}
