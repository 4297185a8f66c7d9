/** Which calls stand out from their partners. It only draws the eye: the findings say what is a fault. */

import type { Absence, Operation } from "./operation";
import { groupBy } from "./standing";

/** The ranks whose call differs from the majority's; all of them on a tie. */
export function oddOnes(parts: (Operation | Absence)[]): Set<number> {
  const present = parts.filter((part) => typeof part !== "string");
  const [most, ...others] = groupBy(present, ({ signature }) => signature.terms).sort((a, b) => b.length - a.length);
  const odd = others[0]?.length === most?.length ? present : others.flat();
  return new Set(odd.map(({ rank }) => rank));
}
