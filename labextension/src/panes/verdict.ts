import type { Finding, Headline, JobOverview } from "../data/messages";
import { lookUp } from "../data/operation";
import type { ConnectionState } from "../view/connection";
import { button, type Child, h } from "../view/dom";
import { count, duration, instant } from "../view/format";
import { badgeOf, outdated, toneOf } from "../view/headline";
import { fileOpener } from "../view/jump";
import type { Scene } from "../view/scene";
import { finding, sentence } from "./finding";
import { placeOf } from "./frames";

const FINDINGS_SHOWN = 3;
const PENDING: Headline = { level: "unknown", label: "No verdict yet", text: "Asking for this moment's verdict…" };

export function verdict(scene: Scene, connection: ConnectionState, dismiss?: () => void): Child {
  const { findings, notes, notices } = scene.moment.diagnosis;
  const job = scene.choices.at === null ? scene.store.sections.overview : null;
  const headline = headlineOf(scene, connection, job);
  const rest = findings.slice(FINDINGS_SHOWN);
  const show = (one: Finding) =>
    finding(one, { link: (frame) => placeOf(scene, frame), showEvidence: (it) => showEvidence(scene, it) });
  const isRepeated = [findings[0]?.summary, notices[0]].includes(headline.text);
  return h(
    "div.verdict",
    { "data-tone": toneOf(headline), "data-level": headline.level },
    h(
      "div.caption",
      {},
      h("span.badge", { role: "status" }, badgeOf(headline)),
      h("span", {}, caption(scene, connection)),
    ),
    !isRepeated && summary(scene, headline),
    findings.slice(0, FINDINGS_SHOWN).map(show),
    rest.length > 0 &&
      h("details", {}, h("summary", {}, count(rest.length, "more finding")), rest.slice(0, 50).map(show)),
    (notices.length > 0 || job?.can_dismiss) &&
      h(
        "div.standing",
        {},
        notices.map((text) => h("div.summary", {}, sentence(text))),
        job?.can_dismiss && dismiss && button("Dismiss", dismiss, { title: "Clear these warnings in every view" }),
      ),
    job && history(job, headline),
    notes.slice(0, 20).map((note) => h("div.note", {}, sentence(note))),
  );
}

function headlineOf({ moment, choices }: Scene, connection: ConnectionState, job: JobOverview | null): Headline {
  if (choices.at !== null && !choices.moment) return PENDING;
  const headline = job?.headline ?? moment.diagnosis.headline;
  if (connection === "live" || connection === "recorded") return headline;
  return outdated(headline, connection === "ended" ? "Ended" : "Not current");
}

function caption({ store, choices, moment }: Scene, connection: ConnectionState): string {
  const { job, overview } = store.sections;
  const taken = store.lacksDumpTime ? "from PyTorch" : new Date(store.origin + store.now).toLocaleString();
  const when = choices.at === null ? taken : choices.moment && `as of ${instant(moment.at, 1)}`;
  const why = moment.diagnosis.findings.reduce((text, { summary }) => text.replace(summary, ""), job.reason).trim();
  return [
    overview?.job.label ?? job.name,
    count(store.histories.length, "rank"),
    job.attempt > 0 && `attempt ${job.attempt}`,
    store.live ? connection : when,
    choices.at === null && !overview && why,
    !store.live &&
      store.held < store.total &&
      `the latest ${count(store.held, "operation")} of ${store.total.toLocaleString("en")}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function summary({ actions, moment, store }: Scene, { level, text }: Headline): Child {
  const since = Math.min(...moment.diagnosis.waits.map((wait) => wait.since ?? Infinity));
  if (level !== "waiting" || since === Infinity) return h("div.summary", {}, sentence(text));
  const waited = duration((store.live ? store.now : moment.at) - since);
  return h(
    "button.summary",
    { onclick: () => actions.choose({ mode: "Waits" }), title: "Show who waits for whom" },
    `${text.replace(/\.$/, "")} (${waited}).`,
  );
}

function showEvidence({ store, actions, now }: Scene, { evidence, kind, severity }: Finding): void {
  const held = evidence.find((reference) => lookUp(store, reference, now));
  if (held) actions.reveal(held);
  else actions.choose({ mode: severity === "fault" ? "Stacks" : kind === "crossed" ? "Timeline" : "Gradients" });
}

/** How the job has ended, its last abort, and its last fault. */
function history({ outcome, abort_report, last_fault }: JobOverview, headline: Headline): Child {
  const lines = (texts: string[]) => texts.map((text) => h("div.detail", {}, sentence(text)));
  const path = outcome?.recording;
  const open = path ? fileOpener(path) : undefined;
  return [
    outcome && outcome.text !== headline.text && h("div", {}, sentence(outcome.text)),
    path && h("div", {}, "Its recording is ", open ? h("button.link", { onclick: open }, path) : path),
    abort_report.length > 0 && h("details", {}, h("summary", {}, "The last abort's report"), lines(abort_report)),
    last_fault &&
      h(
        "details",
        {},
        h("summary", {}, `The last fault, at ${new Date(last_fault.time_ns / 1e6).toLocaleTimeString()}`),
        h("pre.detail", {}, last_fault.verdict),
      ),
  ];
}
