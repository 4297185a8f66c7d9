import type { Inspected, Value } from "../data/messages";
import type { DataSource } from "../sources/data-source";
import { button, type Child, h, patch } from "../view/dom";
import { capitalised, messageOf, NOTHING_PASSES, rankList } from "../view/format";
import { passes, type Scene } from "../view/scene";

const MAX_VARIABLES = 100;

/** The variables that differ between ranks. In a running job, also any expression. */
export class Variables {
  private readonly expression = h("input", {
    placeholder: "An expression, such as len(loader)",
    "aria-label": "Expression",
    spellcheck: "false",
  });
  private readonly frame = h("select", { "aria-label": "Frame" });
  private readonly form = h(
    "div.tools.ask",
    {},
    this.expression,
    this.frame,
    button("Inspect", () => void this.ask()),
  );
  private readonly result = h("div");
  readonly element = h("div.variables", { hidden: true }, this.form, this.result);
  private answer: Inspected | string = "";
  private caption = "";
  private isListing = true;
  private asked = 0;

  constructor(
    private readonly source: DataSource,
    private readonly changed: () => void,
  ) {
    this.expression.onkeydown = ({ key }) => void (key === "Enter" && this.ask());
    this.frame.onchange = () => void this.ask();
  }

  show(scene: Scene, isShown: boolean): void {
    const recorded = scene.store.sections.variables;
    // Opening the tab lists the variables. An expression runs only when the user asks for it.
    if (isShown && this.element.hidden && !recorded && !this.expression.value) void this.ask();
    this.element.hidden = !isShown;
    this.form.hidden = recorded !== null;
    if (!isShown) return;
    const answer = recorded ?? this.answer;
    const caption = recorded ? "As the ranks last recorded them, at the end of this recording." : this.caption;
    patch(this.result, typeof answer === "string" ? h("div.empty", {}, answer) : this.table(scene, answer, caption));
    const depth = typeof answer === "string" ? this.frame.length : answer.depth;
    const name = (index: number) => (index ? `${index} out from it` : "Innermost frame");
    patch(
      this.frame,
      Array.from({ length: Math.max(depth, 1) }, (_, index) => h("option", { value: index }, name(index))),
    );
  }

  private async ask(): Promise<void> {
    const number = ++this.asked;
    const expression = this.expression.value.trim();
    this.answer = "Asking the ranks…";
    this.changed();
    const answer = await this.source.inspect?.({ expression, frame: +this.frame.value }).catch(messageOf);
    if (number !== this.asked) return;
    this.answer = answer ?? "";
    this.isListing = !expression;
    this.caption = `As they were at ${new Date().toLocaleTimeString()}.`;
    this.changed();
  }

  private table(scene: Scene, { values, variables, frames, unanswered }: Inspected, caption: string): Child {
    const isChosen = ({ ranks }: Value) => ranks.some((rank) => passes(scene.choices, rank));
    const rows = (name: Child, some: Value[]) =>
      some
        .filter(isChosen)
        .map(({ ranks, text }, index) =>
          h(
            "tr",
            { "data-first": !index },
            h("th", {}, !index && name),
            h("td", {}, rankList(ranks)),
            h("td.mono", {}, text),
          ),
        );
    const listed = variables
      .slice(0, MAX_VARIABLES)
      .flatMap(({ name, place, values }) =>
        rows([name, place !== "<module>" && h("span.faint", {}, ` in ${place}`)], values),
      );
    const all = [...rows("", values), ...listed];
    const none = values.length || variables.length ? NOTHING_PASSES : "No variable differs between the ranks.";
    const line = (text: string) => h("div.faint", {}, text);
    return [
      all.length ? h("table", {}, all) : this.isListing && frames.length > 0 && h("div.empty", {}, none),
      frames.map(({ ranks, text }) => line(`${capitalised(rankList(ranks))}: ${text}`)),
      unanswered.map(({ ranks, text }) => line(`Nothing from ${rankList(ranks)}: ${text}.`)),
      frames.length > 0 && line(caption),
    ];
  }
}
