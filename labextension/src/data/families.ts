/** Operations that share a colour. Red is kept for faults. */
export const FAMILIES = [
  { name: "all_reduce", pattern: /^all_reduce/, colour: "#3577d4" },
  { name: "all_gather", pattern: /^all_gather/, colour: "#12897b" },
  { name: "reduce_scatter", pattern: /^reduce_scatter/, colour: "#8559d6" },
  { name: "all_to_all", pattern: /^all_to_all/, colour: "#bb4d9c" },
  { name: "broadcast", pattern: /^broadcast/, colour: "#b8691a" },
  { name: "reduce, gather, scatter", pattern: /^(reduce|gather|scatter)$/, colour: "#8c7a12" },
  { name: "send", pattern: /^send/, colour: "#4c8a28" },
  { name: "recv", pattern: /^recv/, colour: "#1887ab" },
  { name: "barrier", pattern: /barrier/, colour: "#6b7686" },
  { name: "set-up, other", pattern: /^/, colour: "#8a7968" },
];

export function familyOf(op: string): number {
  return FAMILIES.findIndex((family) => family.pattern.test(op));
}
