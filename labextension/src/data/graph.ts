/** The wait-for graph, in which ranks with the same state and the same arrows share a node. */

import { groupBy } from "./group-by";
import type { Wait } from "./messages";
import type { RankStatus } from "./rank-status";

export interface GraphNode {
  members: RankStatus[];
  /** How many arrows from a root cause it is. */
  depth: number;
}

export interface GraphEdge {
  from: GraphNode;
  to: GraphNode;
  wait: Wait;
}

/** Up to this many waits, each has its own arrows. With more, waits in the same operation of different groups share them. */
const DETAILED_UP_TO = 12;

export function waitForGraph(statuses: RankStatus[], waits: Wait[]): { nodes: GraphNode[]; edges: GraphEdge[] } {
  const depths = depthsOf(statuses, waits);
  const places = new Map<number, Set<string>>([...depths.keys()].map((rank) => [rank, new Set()]));
  waits.forEach((wait, index) => {
    const name = waits.length > DETAILED_UP_TO ? `${wait.op} ${wait.seq}` : index;
    for (const rank of wait.ranks) places.get(rank)?.add(`in ${name}`);
    for (const rank of wait.waits_for) places.get(rank)?.add(`needed by ${name}`);
  });
  const groupKey = ({ rank, role, state }: RankStatus) =>
    [depths.get(rank), role, state.state, ...[...(places.get(rank) ?? [])].sort()].join();
  const involved = statuses.filter(({ rank }) => depths.has(rank));
  const nodes = groupBy(involved, groupKey).map((members) => ({ members, depth: depths.get(members[0].rank) ?? 0 }));
  return { nodes, edges: edgesOf(nodes, waits) };
}

function edgesOf(nodes: GraphNode[], waits: Wait[]): GraphEdge[] {
  const homes = new Map(nodes.flatMap(({ members }, index) => members.map(({ rank }) => [rank, index] as const)));
  const holding = (ranks: number[]) => new Set(ranks.flatMap((rank) => homes.get(rank) ?? []));
  const edges = new Map<string, GraphEdge>();
  for (const wait of waits) {
    const targets = holding(wait.waits_for);
    for (const from of holding(wait.ranks)) {
      for (const to of targets) {
        const key = `${from} ${to}`;
        if (from !== to && !edges.has(key)) edges.set(key, { from: nodes[from], to: nodes[to], wait });
      }
    }
  }
  return [...edges.values()];
}

/** Breadth first, from the ranks that wait for nobody; in a cycle, from a culprit. */
function depthsOf(statuses: RankStatus[], waits: Wait[]): Map<number, number> {
  const blocked = new Set(waits.flatMap((wait) => (wait.waits_for.length ? wait.ranks : [])));
  const involved = new Set(waits.flatMap((wait) => [...wait.ranks, ...wait.waits_for]));
  const depths = new Map([...involved].filter((rank) => !blocked.has(rank)).map((rank) => [rank, 0]));
  let left = waits.filter((wait) => wait.waits_for.length);
  for (let depth = 1; left.length; depth++) {
    const reached = new Set(left.filter((wait) => wait.waits_for.some((rank) => depths.has(rank))));
    if (!reached.size) {
      const stuck = left.flatMap((wait) => wait.waits_for);
      depths.set(stuck.find((rank) => statuses[rank]?.role === "culprit") ?? stuck[0], 0);
      depth = 0;
    }
    for (const wait of reached) for (const rank of wait.ranks) if (!depths.has(rank)) depths.set(rank, depth);
    left = left.filter((wait) => !reached.has(wait));
  }
  return depths;
}
