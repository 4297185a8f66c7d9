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
  const places = locations.length > 0 && h("div.locations", {}, locations.slice(0, MAX_LOCATIONS).map(location));
  // A warning about values has nothing on the timeline to look at, so its details are its evidence.
  const isOpen = one.severity === "warning" && !one.evidence.length;
  return h(
    "div.finding",
    { "data-key": isOpen ? `${one.kind} ${one.culprits} ${one.since}` : undefined },
    showEvidence
      ? h("button.summary", { onclick: () => showEvidence(one), title: "Show the evidence" }, sentence(summary))
      : h("div.summary", {}, sentence(summary)),
    one.cause ? cause(one, link) : places,
    h(
      "details",
      { open: isOpen },
      h("summary", {}, advice && !one.cause ? "Details, and what usually fixes it" : "Details"),
      one.cause && places,
      [...details, one.cause ? "" : advice].map((text) => h("div.detail", {}, sentence(text))),
    ),
  );
}

/** A few lines of source, with what each rank did beside the line at which they parted. */
function cause({ cause, cause_frames: [own, ...related], advice }: Finding, link: FindingActions["link"]): Child {
  if (!cause) return null;
  const paths = cause.paths.map(({ ranks, text }) => h("div", {}, h("b", {}, rankList(ranks, 3)), " ", sentence(text)));
  const inOwnFile = (frame: Frame) => Number(frame.file === own.file);
  const lines = [own, ...related].sort((a, b) => inOwnFile(b) - inOwnFile(a) || inOwnFile(a) * (a.line - b.line));
  const row = (frame: Frame) =>
    h(
      "div.cause-line",
      { "data-cause": frame === own },
      h("span", {}, link(frame)),
      h("code", {}, frame.source),
      h("div.paths", {}, frame === own && paths),
    );
  return h(
    "div.cause",
    {},
    h("div.faint", {}, cause.certain ? "Cause" : "Likely cause"),
    h("div.cause-lines", {}, lines.map(row)),
    advice && h("div", {}, h("b", {}, "Fix: "), sentence(advice)),
  );
}

/** Findings quote source between backticks. */
export function sentence(text: string): Child {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}
