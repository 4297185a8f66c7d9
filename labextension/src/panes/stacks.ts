import { groupBy } from "../data/group-by";
import { lookUp } from "../data/operation";
import type { RankStatus } from "../data/rank-status";
import { type Child, h } from "../view/dom";
import { capitalised, count, NOTHING_PASSES, rankList } from "../view/format";
import { ranksOf, type Scene } from "../view/scene";
import { stackOf } from "./frames";
import { activityOf, roleTag } from "./ranks";

const MAX_PLACES = 24;

/** Where each rank is now. Ranks at the same place are shown once, and the culprits first. */
export function stacks(scene: Scene): Child {
  const place = (one: RankStatus) => {
    const { state, stack, native, detail } = one.state;
    const frames = stackNow(scene, one).map(({ file, line }) => `${file}:${line}`);
    return [one.role, state, detail, stack, native, one.wait?.op, one.wait?.group_label, frames].join();
  };
  const blamed = ([{ role }]: RankStatus[]) => Number(role === "culprit");
  const { store, choices } = scene;
  const members = choices.group === null ? null : new Set(store.ranksOfGroup(choices.group));
  const needed = new Set(scene.waits.flatMap((wait) => (wait.op === choices.op ? wait.waits_for : [])));
  const isShown = ({ rank, wait }: RankStatus) =>
    (members?.has(rank) ?? true) && (choices.op === null || wait?.op === choices.op || needed.has(rank));
  const places = groupBy(scene.rows.flat().filter(isShown), place).sort((a, b) => blamed(b) - blamed(a));
  if (!places.length) return h("div.empty", {}, NOTHING_PASSES);
  return h(
    "div.places",
    {},
    places.slice(0, MAX_PLACES).map((alike) => block(scene, alike)),
    places.length > MAX_PLACES && h("div.faint", {}, `and ${count(places.length - MAX_PLACES, "more place")}`),
  );
}

/** PyTorch's dumps have no current stacks, but a rank that waits has its operation's. */
function stackNow({ store, moment, now }: Scene, { rank, state, wait }: RankStatus) {
  const current = moment.states.stacks[state.stack];
  const reference = current.length ? undefined : wait?.evidence.find(([owner]) => owner === rank);
  return (reference && lookUp(store, reference, now)?.stack) ?? current;
}

function block(scene: Scene, members: RankStatus[]): Child {
  const [first] = members;
  const stack = stackNow(scene, first);
  const native = scene.moment.states.stacks[first.state.native];
  const locals = Object.entries(first.state.locals);
  return h(
    "section.place-block",
    { "data-role": first.role },
    h(
      "header",
      {},
      h("b", {}, capitalised(rankList(ranksOf(members)))),
      roleTag(first),
      h("span.faint", {}, activityOf(scene, first)),
    ),
    first.state.state === "dead" && stack.length > 0 && h("div.faint", {}, "Last seen here, before it died:"),
    stack.length ? stackOf(scene, stack) : h("div.faint", {}, "No stack is known."),
    locals.length > 0 &&
      h(
        "div.locals",
        {},
        h("div.faint", {}, `Locals on rank ${first.rank}`),
        locals.map(([name, value]) => h("div.mono", {}, `${name} = ${value}`)),
      ),
    native.length > 0 && h("details", {}, h("summary", {}, "Native stack"), stackOf(scene, native)),
  );
}
