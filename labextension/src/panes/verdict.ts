import type { Finding } from "../data/messages";
import { lookUp } from "../data/operation";
import type { ConnectionState } from "../view/connection";
import { type Child, h } from "../view/dom";
import { capitalised, count, duration, instant, rankList, waitSentence } from "../view/format";
import { elapsed, type Scene } from "../view/scene";
import { placeOf } from "./frames";

const FINDINGS_SHOWN = 3;

export function verdict(scene: Scene, connection: ConnectionState): Child {
  const { findings, notes } = scene.moment.diagnosis;
  const [tone, label] = headline(scene);
  const rest = findings.slice(FINDINGS_SHOWN);
  return h(
    "div.verdict",
    { "data-tone": tone },
    h("div.caption", {}, h("span.badge", { role: "status" }, label), h("span", {}, caption(scene, connection))),
    scene.moment.diagnosis.status !== "fault" && summaryWithoutFault(scene),
    findings.slice(0, FINDINGS_SHOWN).map((one) => finding(scene, one)),
    rest.length > 0 &&
      h(
        "details",
        {},
        h("summary", {}, `${count(rest.length, "more finding")}`),
        rest.slice(0, 50).map((one) => finding(scene, one)),
      ),
    notes.slice(0, 20).map((note) => h("div.note", {}, sentence(note))),
  );
}

function headline({ moment, waits }: Scene): [tone: string, label: string] {
  const { status, findings } = moment.diagnosis;
  if (status === "fault") return ["fault", findings.some(({ proven }) => proven) ? "▲ Fault" : "▲ Suspected hang"];
  if (waits.length) return ["warn", "◷ Waiting"];
  return status === "healthy" ? ["good", "✓ Healthy"] : ["none", "? Inconclusive"];
}

function caption({ store, choices, moment, now }: Scene, connection: ConnectionState): string {
  const { name, attempt, reason } = store.sections.job;
  const taken = store.lacksDumpTime ? "PyTorch dumps" : new Date(store.origin + store.now).toLocaleString();
  const when = choices.at === null ? taken : `as of ${instant(moment.at ?? now, 1)}`;
  const why = moment.diagnosis.findings.reduce((text, { summary }) => text.replace(summary, ""), reason).trim();
  return [
    name,
    count(store.histories.length, "rank"),
    attempt > 0 && `attempt ${attempt}`,
    store.live ? connection : when,
    choices.at === null && why,
    !store.live &&
      store.held < store.total &&
      `the latest ${count(store.held, "operation")} of ${store.total.toLocaleString("en")}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

/** Who waits for whom, long before it could be called a fault. */
function summaryWithoutFault(scene: Scene): Child {
  const { waits, actions, moment } = scene;
  const wait = waits.find(({ waits_for }) => waits_for.length) ?? waits[0];
  if (!wait) {
    const healthy = moment.diagnosis.status === "healthy";
    return h(
      "div.summary",
      {},
      healthy ? "No rank is stuck." : "No fault was found, but too little was seen to judge.",
    );
  }
  const waited = elapsed(scene, wait.since);
  const more = waits.length > 1 ? `, and ${count(waits.length - 1, "more wait")}` : "";
  return h(
    "button.summary",
    { onclick: () => actions.choose({ mode: "Waits" }), title: "Show who waits for whom" },
    `${waitSentence(wait)}${Number.isNaN(waited) ? "" : ` (${duration(waited)})`}${more}.`,
  );
}

function finding(scene: Scene, { summary, details, advice, locations, frames, evidence }: Finding): Child {
  const { store, actions, now } = scene;
  const showEvidence = () => {
    const held = evidence.find((reference) => lookUp(store, reference, now));
    if (held) actions.reveal(held);
    else actions.choose({ mode: "Stacks" });
  };
  const location = ({ ranks }: Finding["locations"][number], index: number) => [
    h("span", {}, capitalised(rankList(ranks, 3))),
    h("span", {}, placeOf(scene, frames[index])),
    h("code", {}, frames[index].source),
  ];
  return h(
    "div.finding",
    {},
    h("button.summary", { onclick: showEvidence, title: "Show the evidence" }, sentence(summary)),
    locations.length > 0 && h("div.locations", {}, locations.slice(0, 6).map(location)),
    h(
      "details",
      {},
      h("summary", {}, "Details, and what usually fixes it"),
      [...details, advice].map((text) => h("div.detail", {}, sentence(text))),
    ),
  );
}

/** Findings quote source between backticks. */
function sentence(text: string): Child {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}
