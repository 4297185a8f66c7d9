import type { Operation } from "../data/operation";
import { button, type Child, h, patch } from "./dom";
import { type Actions, type Choices, FOLD_ABOVE, type Mode, passes, type Scene } from "./scene";

const MODES: Mode[] = ["Timeline", "Sequence", "Waits", "Stacks", "Variables", "Gradients"];

/** The tabs and the filters. */
export class Toolbar {
  private readonly tabs = h("div.tabs", { role: "tablist" });
  private readonly ranks = h("input", { placeholder: "Ranks: 0,2-3", "aria-label": "Filter by rank", size: 11 });
  private readonly group = h("select", { "aria-label": "Filter by group" });
  private readonly op = h("select", { "aria-label": "Filter by operation" });
  private readonly extras = h("div.tools");
  readonly element = h("div.toolbar", {}, this.tabs, h("div.tools", {}, this.ranks, this.group, this.op), this.extras);
  private listed: unknown[] = [];

  constructor(private readonly actions: Actions) {
    this.ranks.oninput = () => this.filterRanks();
    this.group.onchange = () => actions.choose({ group: this.group.value ? +this.group.value : null, anchor: null });
    this.op.onchange = () => actions.choose({ op: this.op.value || null });
  }

  show(scene: Scene, extras: Child): void {
    const { store, choices } = scene;
    const tab = (mode: Mode) =>
      h(
        "button.tab",
        { role: "tab", "aria-selected": `${mode === choices.mode}`, onclick: () => this.actions.choose({ mode }) },
        mode,
      );
    const toggleFolding = () => this.actions.choose({ folded: !choices.folded });
    const foldable = store.histories.length > FOLD_ABOVE && choices.mode === "Timeline";
    patch(
      this.tabs,
      MODES.filter((mode) => mode !== "Gradients" || store.sections.gradients || mode === choices.mode).map(tab),
    );
    patch(this.extras, foldable && button(choices.folded ? "Unfold ranks" : "Fold ranks", toggleFolding), extras);
    this.listOptions(scene);
    select(this.group, `${choices.group ?? ""}`);
    select(this.op, choices.op ?? "");
  }

  /** Drop the filters that would hide an operation. */
  clearFiltersHiding(choices: Choices, operation: Operation): void {
    if (choices.group !== operation.match.group) choices.group = null;
    if (choices.op !== operation.signature.op) choices.op = null;
    if (passes(choices, operation.rank)) return;
    this.ranks.value = "";
    this.filterRanks();
  }

  private listOptions({ store }: Scene): void {
    const listed = [store, store.groups.size, store.ops.size];
    if (listed.every((item, index) => item === this.listed[index])) return;
    this.listed = listed;
    const option = (value: string | number, label: string) => h("option", { value }, label);
    const groups = [...store.groups.keys()].map((index) => option(index, store.group(index).label));
    patch(this.group, option("", "All groups"), groups);
    patch(
      this.op,
      option("", "All operations"),
      [...store.ops].sort().map((op) => option(op, op)),
    );
  }

  private filterRanks(): void {
    const parts = this.ranks.value
      .replace(/\s*-\s*/g, "-")
      .split(/[\s,]+/)
      .filter(Boolean);
    const ranges = parts.map((part) => /^(\d+)(?:-(\d*))?$/.exec(part));
    const valid = ranges.every((match) => match !== null);
    this.ranks.setAttribute("aria-invalid", `${!valid}`);
    if (!valid) return;
    const ranks = ranges.map(([, first, last]): [number, number] => [
      +first,
      last === "" ? Infinity : +(last ?? first),
    ]);
    this.actions.choose({ ranks: ranks.length ? ranks : null });
  }
}

/** Setting the value that it already has would disturb an open menu. */
function select(element: HTMLSelectElement, value: string): void {
  if (element.value !== value) element.value = value;
}
