import { busyStretches, shareAt, timeAt } from "../data/playback";
import type { Store } from "../data/store";
import type { DataSource } from "../sources/data-source";
import { button, h } from "./dom";
import { instant, messageOf } from "./format";
import type { Actions, Scene } from "./scene";

const STEPS = 1000;
/** Playing takes as long as the recording did, but within these limits. */
const SHORTEST_PLAY_MS = 4000;
const LONGEST_PLAY_MS = 20_000;

/** Moves through a recording. The findings at each time come from the source. */
export class Scrubber {
  private readonly play = button("▶ Play", () => this.toggle());
  private readonly slider = h("input", { type: "range", max: STEPS, value: STEPS, "aria-label": "Time" });
  private readonly clock = h("span.clock");
  readonly element = h("div.scrubber", {}, this.play, this.slider, this.clock);
  private store: Store | null = null;
  private length = 0;
  private at: number | null = null;
  private playing = 0;
  private asking = false;
  private problem = "";

  constructor(
    private readonly source: DataSource,
    private readonly actions: Actions,
    signal: AbortSignal,
  ) {
    this.slider.oninput = () => {
      this.stop();
      this.seek((this.slider.valueAsNumber / STEPS) * this.length);
    };
    signal.addEventListener("abort", () => this.stop());
  }

  show({ store, now }: Scene): void {
    this.element.hidden = store.live || !store.total || !store.origin || !this.source.moment;
    this.store = store;
    this.length = store.now;
    const step = 10 ** Math.floor(Math.log10(Math.max(this.length, 1) / 100));
    const text = `${instant(now, step)} of ${instant(this.length, step)}`;
    if (this.element.hidden) return;
    this.clock.textContent = this.problem || text;
    this.slider.setAttribute("aria-valuetext", text);
  }

  private seek(time: number): void {
    this.at = time < this.length ? time : null;
    this.actions.choose(this.at === null ? { at: null, moment: null } : { at: this.at });
    void this.ask();
  }

  /** One question at a time, and always about the latest position. */
  private async ask(): Promise<void> {
    const { at } = this;
    if (this.asking || at === null) return;
    this.asking = true;
    try {
      const moment = await this.source.moment?.(at);
      this.problem = "";
      if (moment && this.at !== null) this.actions.choose({ moment });
    } catch (error) {
      this.problem = messageOf(error);
      this.actions.choose({ moment: null });
    }
    this.asking = false;
    if (this.at !== at) void this.ask();
  }

  private toggle(): void {
    if (this.playing) {
      this.stop();
      return;
    }
    const stretches = busyStretches(this.store?.histories ?? [], this.length);
    const total = stretches.reduce((sum, { weight }) => sum + weight, 0);
    const lasts = Math.min(Math.max(this.length, SHORTEST_PLAY_MS), LONGEST_PLAY_MS);
    const [from, began] = [shareAt(stretches, this.at ?? 0) / total, performance.now()];
    this.play.textContent = "❚❚ Pause";
    this.playing = window.setInterval(() => {
      const time = timeAt(stretches, (from + (performance.now() - began) / lasts) * total);
      this.slider.value = `${(time / this.length) * STEPS}`;
      this.seek(time);
      if (this.at === null) this.stop();
    }, 40);
  }

  private stop(): void {
    clearInterval(this.playing);
    this.playing = 0;
    this.play.textContent = "▶ Play";
  }
}
