import type { Finding, Frame } from "../data/messages";
import { type Child, h } from "../view/dom";
import { capitalised, rankList } from "../view/format";

const MAX_LOCATIONS = 6;

export interface FindingActions {
  link(frame: Frame): Child;
  showEvidence?(finding: Finding): void;
}

export function finding(one: Finding, { link, showEvidence }: FindingActions): Child {
  const { summary, details, advice, locations, frames } = one;
  const location = ({ ranks }: Finding["locations"][number], index: number) => [
    h("span", {}, capitalised(rankList(ranks, 3))),
    h(
      "span",
      {},
      link(frames[index]),
      one.kind === "dead" && ranks.some((rank) => one.culprits.includes(rank)) && " (last seen)",
    ),
    h("code", {}, frames[index].source),
  ];
  return h(
    "div.finding",
    {},
    showEvidence
      ? h("button.summary", { onclick: () => showEvidence(one), title: "Show the evidence" }, sentence(summary))
      : h("div.summary", {}, sentence(summary)),
    locations.length > 0 && h("div.locations", {}, locations.slice(0, MAX_LOCATIONS).map(location)),
    h(
      "details",
      {},
      h("summary", {}, advice ? "Details, and what usually fixes it" : "Details"),
      [...details, advice].map((text) => h("div.detail", {}, sentence(text))),
    ),
  );
}

/** Findings quote source between backticks. */
export function sentence(text: string): Child {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}
