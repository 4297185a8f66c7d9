/** nbflight's outputs in a notebook. They ask the server, so they work with no kernel and after a reload. */

import type { IRenderMime, IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { Widget } from "@lumino/widgets";
import type { Card, Frame, SavedView } from "../data/messages";
import { finding } from "../panes/finding";
import { linkTo } from "../panes/frames";
import { jobSource } from "../sources/server";
import styles from "../styles/view.css";
import { Controls } from "../view/controls";
import { h, patch } from "../view/dom";
import { badgeOf, toneOf } from "../view/headline";
import { opener } from "../view/jump";
import { currentTheme } from "../view/theme";
import { keepPlainKeys, View } from "../view/view";
import type { JobList } from "./jobs";

const CARD = "application/vnd.nbflight.card+json";
const SAVED_VIEW = "application/vnd.nbflight.view+json";
const FINDINGS_SHOWN = 2;

export function addOutputs(renderers: IRenderMimeRegistry, list: JobList): void {
  renderers.addFactory({ safe: true, mimeTypes: [CARD], createRenderer: () => new CardOutput(list) }, 0);
  renderers.addFactory({ safe: true, mimeTypes: [SAVED_VIEW], createRenderer: () => new ViewOutput(list) }, 0);
}

/** The verdict in the cell that hangs. It has the buttons for as long as that fault stands. */
class CardOutput extends Widget implements IRenderMime.IRenderer {
  private readonly head = h("div.head");
  private readonly notices = h("div.notices", { role: "status" });
  private readonly root = h("div.frame-of-card.themed", {}, h("style", {}, styles), this.head, this.notices);
  private card: Card | null = null;
  private controls: Controls | null = null;

  constructor(private readonly list: JobList) {
    super();
    this.root.onkeydown = keepPlainKeys;
    this.node.append(this.root);
    this.disposed.connect(list.watch(() => this.draw()));
  }

  async renderModel({ data }: IRenderMime.IMimeModel): Promise<void> {
    this.card = data[CARD] as unknown as Card;
    this.controls = new Controls(jobSource(this.card.job), this.root, () => this.draw());
    this.draw();
    void this.list.refresh();
  }

  private draw(): void {
    if (!this.card || !this.controls) return;
    const { job, epoch, diagnosis, marks } = this.card;
    const state = this.list.find(job);
    const isFault = diagnosis.status === "fault";
    const isLatest = !this.node.closest(".jp-OutputArea-child")?.matches(":has(~ * .nbf-frame-of-card[data-fault])");
    const isOfThisFault = state && state.epoch - Number(state.is_aborting) === epoch && isLatest && isFault;
    const stands = Boolean(isOfThisFault && state.headline.level === "fault" && !state.outcome);
    const link = (frame: Frame) => linkTo(frame, opener(this.root, marks, frame));
    this.controls.follow(stands && state ? state : null);
    this.root.dataset.theme = currentTheme().name;
    this.root.toggleAttribute("data-stands", stands);
    this.root.toggleAttribute("data-fault", isFault);
    const verdict = h(
      "div.card-verdict",
      { "data-tone": toneOf(diagnosis.headline) },
      h(
        "div.card-caption",
        {},
        h("span.card-badge", {}, badgeOf(diagnosis.headline)),
        !stands && isFault && "earlier in this cell",
      ),
      diagnosis.findings.slice(0, FINDINGS_SHOWN).map((one) => finding(one, { link })),
    );
    patch(this.head, verdict, this.controls.buttons());
    patch(this.notices, this.controls.notices());
  }
}

/** Follows the widget. Where that cannot be drawn, this shows the view instead, or else the saved text. */
class ViewOutput extends Widget implements IRenderMime.IRenderer {
  private readonly text = h("pre", { class: "nbflight-verdict" });
  private view: View | null = null;
  private job = "";
  private missedWidget = 0;

  constructor(private readonly list: JobList) {
    super();
    this.node.append(this.text);
    this.disposed.connect(list.watch(() => this.choose()));
    this.disposed.connect(() => this.view?.dispose());
  }

  async renderModel({ data }: IRenderMime.IMimeModel): Promise<void> {
    const { job, text } = data[SAVED_VIEW] as unknown as SavedView;
    this.job = job;
    this.text.textContent = text;
  }

  private choose(): void {
    const widget = this.node.closest(".jp-OutputArea-child")?.previousElementSibling?.querySelector(".nbf-view");
    this.missedWidget = widget || !this.node.isConnected ? 0 : this.missedWidget + 1;
    // The widget gets the time of one poll to appear.
    if (widget) {
      this.view?.dispose();
      this.view = null;
    } else if (!this.view && this.missedWidget > 1 && this.list.find(this.job)) {
      this.view = new View(this.node, jobSource(this.job));
    }
    this.text.hidden = this.view !== null;
    this.node.toggleAttribute("data-nbflight-stands-in", this.view !== null);
  }
}
