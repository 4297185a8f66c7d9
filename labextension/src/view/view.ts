import type { Reference } from "../data/columns";
import type { Update } from "../data/messages";
import { lookUp } from "../data/operation";
import { Store } from "../data/store";
import { details } from "../panes/details";
import { gradients } from "../panes/gradients";
import { rankCards } from "../panes/ranks";
import { sequence } from "../panes/sequence";
import { stacks } from "../panes/stacks";
import { Variables } from "../panes/variables";
import { verdict } from "../panes/verdict";
import { waitGraph } from "../panes/waits";
import type { DataListener, DataSource } from "../sources/data-source";
import styles from "../styles/view.css";
import { Timeline } from "../timeline/timeline";
import { Connection } from "./connection";
import { Controls } from "./controls";
import { h, patch } from "./dom";
import { opener } from "./jump";
import { type Actions, Choices, makeScene, type Scene } from "./scene";
import { Scrubber } from "./scrubber";
import { currentTheme, watchTheme } from "./theme";
import { Toolbar } from "./toolbar";

/** The whole view. It owns the data and the user's choices, and redraws once a frame when either changes. */
export class View implements DataListener {
  private readonly lifetime = new AbortController();
  readonly signal = this.lifetime.signal;
  private store: Store | null = null;
  private choices = new Choices();
  private onScreen = true;
  private frame = 0;

  private readonly actions: Actions = {
    choose: (changes) => {
      Object.assign(this.choices, changes);
      this.redraw();
    },
    reveal: (reference) => this.reveal(reference),
    opener: (frame) => opener(this.root, this.store?.sections.marks ?? [], frame),
  };

  private readonly root = h("div.view.themed");
  private drawnWidth = 0;
  private readonly size = new ResizeObserver(() => {
    if (this.root.clientWidth !== this.drawnWidth) this.redraw();
  });
  private readonly head = h("div.head");
  private readonly notices = h("div.notices", { role: "status" });
  private readonly cards = h("div.ranks", { role: "list", "aria-label": "Ranks" });
  private readonly pane = h("div.pane");
  private readonly foot = h("div.foot");
  private readonly timeline = new Timeline(() => this.redraw());
  private readonly toolbar = new Toolbar(this.actions);
  private readonly connection = new Connection(this, () => this.redraw());
  private readonly controls: Controls;
  private readonly scrubber: Scrubber;
  private readonly variables: Variables;

  constructor(parent: HTMLElement, source: DataSource) {
    this.controls = new Controls(source, this.root, () => this.redraw());
    this.scrubber = new Scrubber(source, this.actions, this.signal);
    this.variables = new Variables(source, () => this.redraw());
    const main = h("div.main", {}, this.toolbar.element, this.timeline.element, this.pane, this.variables.element);
    // The slider comes first, so that it stays under the pointer when the verdict changes its height.
    const parts = [this.scrubber.element, this.head, this.notices, this.cards, main, this.foot];
    this.root.append(h("style", {}, styles), ...parts);
    this.root.onkeydown = keepPlainKeys;
    parent.append(this.root);
    this.observe();
    this.redraw();
    source.start(this);
  }

  get visible(): boolean {
    return this.onScreen && !document.hidden;
  }

  update(update: Update): void {
    if (update.reset) {
      // The indices of groups belong to the store that is being replaced.
      this.store = new Store(update);
      this.actions.choose({ group: null, anchor: null });
    } else {
      this.store?.apply(update);
    }
    this.connection.received(update.live);
  }

  failed(message: string): void {
    this.connection.lose(message);
  }

  ended(): void {
    this.connection.end();
  }

  dispose(): void {
    this.lifetime.abort();
    cancelAnimationFrame(this.frame);
    this.root.remove();
  }

  private observe(): void {
    const sight = new IntersectionObserver((entries) => {
      this.onScreen = entries.at(-1)?.isIntersecting ?? true;
      this.connection.check();
    });
    for (const observer of [this.size, sight]) {
      observer.observe(this.root);
      this.signal.addEventListener("abort", () => observer.disconnect());
    }
    document.addEventListener("visibilitychange", () => this.connection.check(), { signal: this.signal });
    watchTheme(() => this.redraw(), this.signal);
  }

  private reveal(reference: Reference): void {
    const operation = this.store && lookUp(this.store, reference, this.store.now);
    if (!operation) return;
    const { mode } = this.choices;
    this.toolbar.clearFiltersHiding(this.choices, operation);
    this.timeline.viewport.bringIn(operation.begin, operation.end);
    this.actions.choose({
      selected: reference,
      anchor: operation.match,
      mode: mode === "Sequence" ? mode : "Timeline",
    });
    requestAnimationFrame(() => this.foot.scrollIntoView({ block: "nearest" }));
  }

  private redraw(): void {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      const width = this.root.clientWidth;
      this.drawnWidth = width;
      if (!width && !this.signal.aborted) {
        // It may be shown again before the observer has seen it hidden, as when JupyterLab changes its theme.
        this.size.unobserve(this.root);
        this.size.observe(this.root);
      }
      this.root.dataset.theme = currentTheme().name;
      this.root.dataset.connection = this.connection.state;
      this.root.toggleAttribute("data-empty", !this.store);
      this.controls.follow((this.connection.state !== "ended" && this.store?.sections.overview) || null);
      patch(
        this.notices,
        this.connection.notice(Boolean(this.store?.sections.overview?.outcome)),
        this.controls.notices(),
      );
      if (this.store) this.draw(makeScene(this.store, this.choices, this.actions), width);
    });
  }

  private draw(scene: Scene, width: number): void {
    const { mode } = scene.choices;
    patch(this.head, verdict(scene, this.connection.state, this.controls.dismiss), this.controls.buttons());
    patch(this.cards, rankCards(scene));
    this.toolbar.show(scene, mode === "Timeline" && this.timeline.buttons(scene));
    this.timeline.element.hidden = mode !== "Timeline";
    if (mode === "Timeline") this.timeline.show(scene, width);
    patch(
      this.pane,
      mode === "Sequence" && sequence(scene, width),
      mode === "Waits" && waitGraph(scene, width),
      mode === "Stacks" && stacks(scene),
      mode === "Gradients" && gradients(scene, width),
    );
    this.variables.show(scene, mode === "Variables");
    this.scrubber.show(scene);
    patch(this.foot, details(scene));
  }
}

/** A notebook would take D or Enter for its own shortcuts. Those with a modifier are still its. */
export function keepPlainKeys(event: KeyboardEvent): void {
  const modified = event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
  if (!modified) event.stopPropagation();
}
