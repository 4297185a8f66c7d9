/** Which calls stand out from their partners. It only draws the eye: the findings say what is a fault. */

import type { Absence, Operation } from "./operation";
import { groupBy } from "./standing";

/** Ranks rightly give these different shapes. */
const UNEVEN = /^(gather|scatter|all_gather|reduce_scatter|all_to_all|all_to_all_single)$/;

function likeness({ signature, meeting }: Operation): string {
  const { op, input_shapes, output_shapes, input_dtypes, output_dtypes, reduce_op, root, members } = signature;
  const dtype = input_dtypes[0] ?? output_dtypes[0];
  const shapes = input_shapes.length ? input_shapes : output_shapes;
  const sizes = UNEVEN.test(op) ? [] : shapes.map((shape) => shape.reduce((a, b) => a * b, 1));
  return [meeting.pair ? "" : op, sizes, dtype, reduce_op, root, members].join("|");
}

/** The ranks whose call differs from the majority's; all of them on a tie. */
export function oddOnes(parts: (Operation | Absence)[]): Set<number> {
  const present = parts.filter((part) => typeof part !== "string");
  const [most, ...others] = groupBy(present, likeness).sort((a, b) => b.length - a.length);
  const odd = others[0]?.length === most?.length ? present : others.flat();
  return new Set(odd.map(({ rank }) => rank));
}
