import { type GraphEdge, type GraphNode, waitForGraph } from "../data/graph";
import { groupBy } from "../data/group-by";
import type { Wait } from "../data/messages";
import { lookUp } from "../data/operation";
import { type Child, h, svg } from "../view/dom";
import { capitalised, count, duration, NOTHING_PASSES, numbered, rankList, waitSentence } from "../view/format";
import { elapsed, isChosen, ranksOf, type Scene } from "../view/scene";
import { activityOf, roleTag } from "./ranks";

const NODE_HEIGHT = 82;
const GAP = { x: 110, y: 18 };
const MAX_NODES = 24;
const MAX_LISTED = 10;

type Places = Map<GraphNode, [x: number, y: number, width: number]>;

/** Arrows run from those who wait to those they need, so root causes are on the right. */
export function waitGraph(scene: Scene, available: number): Child {
  const waits = scene.waits.filter((wait) => isChosen(scene, wait));
  if (!waits.length) return h("div.empty", {}, scene.waits.length ? NOTHING_PASSES : "No rank is waiting.");
  const { nodes, edges } = waitForGraph(scene.statuses, waits);
  const depths = new Map(nodes.flatMap(({ members, depth }) => members.map(({ rank }) => [rank, depth])));
  const nearness = ({ waits_for }: Wait) =>
    waits_for.reduce((least, rank) => Math.min(least, depths.get(rank) ?? 0), 1e9);
  waits.sort((a, b) => nearness(a) - nearness(b));
  const limit = scene.choices.showsAllWaits ? waits.length : MAX_LISTED;
  const showAll = () => scene.actions.choose({ showsAllWaits: true });
  const shown = nodes.sort((a, b) => a.depth - b.depth).slice(0, MAX_NODES);
  const layers = groupBy(shown, ({ depth }) => depth).reverse();
  const margin = edges.some(({ from, to }) => from.depth === to.depth) ? 40 : 0;
  const pitch = GAP.x + Math.max(130, Math.min(240, (available - 24 - margin + GAP.x) / layers.length - GAP.x));
  const width = Math.floor(layers.length * pitch) - GAP.x + margin;
  const backward = edges.some(({ from, to }) => from.depth < to.depth);
  const height = Math.max(...layers.map((layer) => layer.length)) * (NODE_HEIGHT + GAP.y) - GAP.y;
  const places = placeNodes(layers, pitch, height);
  const room = height + (backward ? 76 : 0);
  return h(
    "div.waits",
    {},
    h(
      "div.scroll",
      {},
      h(
        "div.graph",
        { style: `width: ${width}px; height: ${room}px`, role: "img", "aria-label": "Wait-for graph" },
        svg(
          "svg",
          { width, height: room },
          edges.map((edge) => arrow(edge, places, scene.store.hasSubgroups)),
        ),
        [...places].map(([one, box]) => node(scene, one, ...box)),
      ),
    ),
    waits.slice(0, limit).map((wait) => listed(scene, wait)),
    waits.length > limit && h("button.link", { onclick: showAll }, `Show ${count(waits.length - limit, "more wait")}`),
    nodes.length > MAX_NODES && h("div.faint", {}, "The graph shows only the ranks nearest to the cause."),
  );
}

function placeNodes(layers: GraphNode[][], pitch: number, height: number): Places {
  const places: Places = new Map();
  layers.forEach((layer, column) => {
    const top = (height - layer.length * (NODE_HEIGHT + GAP.y) + GAP.y) / 2;
    for (const [row, one] of layer.entries()) {
      places.set(one, [column * pitch, top + row * (NODE_HEIGHT + GAP.y), pitch - GAP.x]);
    }
  });
  return places;
}

function node(scene: Scene, { members }: GraphNode, x: number, y: number, width: number): Child {
  const [first] = members;
  const names = capitalised(rankList(ranksOf(members), 2));
  return h(
    "div.card",
    { "data-role": first.role, style: `left: ${x}px; top: ${y}px; width: ${width}px; height: ${NODE_HEIGHT}px` },
    h("div.card-head", {}, h("b", {}, names.length > 15 ? count(members.length, "rank") : names), roleTag(first)),
    h("div.line", {}, activityOf(scene, first)),
    h("div.line.faint", {}, names.length > 15 ? names : first.frame?.place),
  );
}

function arrow({ from, to, wait }: GraphEdge, places: Places, namesGroup: boolean): Child {
  const [source, target] = [places.get(from), places.get(to)];
  if (!source || !target) return null;
  const [x0, y0] = [source[0] + source[2], source[1] + NODE_HEIGHT / 2];
  const [x1, y1] = [target[0], target[1] + NODE_HEIGHT / 2];
  const shape = (curve: string, tip: string, label?: [number, number]) => [
    svg("path.edge", { d: curve }),
    svg("path.tip", { d: tip }),
    label && svg("text", { x: label[0], y: label[1] }, numbered(wait.op, wait.seq)),
    label && namesGroup && svg("text", { x: label[0], y: label[1] + 19 }, wait.group_label.slice(0, 20)),
  ];
  if (x1 > source[0]) {
    const middle = (x0 + x1) / 2;
    const curve = `M${x0},${y0} C${middle},${y0} ${middle},${y1} ${x1 - 8},${y1}`;
    return shape(curve, `M${x1},${y1} l-9,-5 v10z`, [middle, (y0 + y1) / 2 - 7]);
  }
  if (x1 === source[0])
    return shape(
      `M${x0},${y0 + 8} C${x0 + 44},${y0 + 8} ${x0 + 44},${y1 - 8} ${x0 + 8},${y1 - 8}`,
      `M${x0},${y1 - 8} l9,-5 v10z`,
    );
  // An arrow that closes a cycle goes back underneath.
  const [startX, endX] = [source[0], target[0]].map((x) => x + source[2] / 2);
  const [startY, endY] = [source[1], target[1]].map((y) => y + NODE_HEIGHT);
  const low = Math.max(startY, endY) + 48;
  const curve = `M${startX},${startY} C${startX},${low} ${endX},${low} ${endX},${endY + 8}`;
  return shape(curve, `M${endX},${endY} l-5,9 h10z`, [(startX + endX) / 2, low + 3]);
}

function listed(scene: Scene, wait: Wait): Child {
  const operation = wait.evidence[0] && lookUp(scene.store, wait.evidence[0], scene.now);
  const waited = elapsed(scene, wait.since);
  const text = `${waitSentence(wait)} on ${wait.group_label}${Number.isNaN(waited) ? "" : `, for ${duration(waited)}`}.`;
  const onclick = () => scene.actions.reveal(wait.evidence[0]);
  return h("div", {}, operation ? h("button.link", { onclick }, text) : text);
}
