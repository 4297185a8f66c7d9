/** Finds the calls to highlight as different from the other ranks' calls. Only the findings say what is a fault. */

import { groupBy } from "./group-by";
import type { Absence, Operation } from "./operation";

/** The ranks whose call differs from the majority's; all of them on a tie. */
export function differingRanks(parts: (Operation | Absence)[]): Set<number> {
  const present = parts.filter((part) => typeof part !== "string");
  const [most, ...others] = groupBy(present, ({ signature }) => signature.agreement).sort(
    (a, b) => b.length - a.length,
  );
  const odd = others[0]?.length === most?.length ? present : others.flat();
  return new Set(odd.map(({ rank }) => rank));
}
