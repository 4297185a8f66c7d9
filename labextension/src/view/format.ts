import { NONE, type Signature, type Wait } from "../data/messages";
import type { Role } from "../data/rank-status";

export const ROLE_SIGNS: Record<Role, string> = { culprit: "▲", straggler: "△", warning: "△", waiting: "◷", "": "" };

export const NOTHING_PASSES = "Nothing matches the filters.";

const STATE_WORDS: Record<string, string> = {
  gil: "GIL held",
  stopped: "suspended",
  unrecorded: "no record",
  unknown: "state unknown",
};

export function stateName(state: string): string {
  return STATE_WORDS[state] ?? state;
}

export function count(number: number, noun: string): string {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

/** "0-2, 5", cut short after a few runs. */
export function ranges(ranks: number[], most = 4): string {
  const runs: number[][] = [];
  for (const rank of ranks.toSorted((a, b) => a - b)) {
    const run = runs.at(-1);
    if (run && run[1] === rank - 1) run[1] = rank;
    else runs.push([rank, rank]);
  }
  const shown = runs
    .slice(0, most)
    .map(([first, last]) => (first === last ? first : `${first}${last - first > 1 ? "-" : ", "}${last}`));
  return shown.join(", ") + (runs.length > most ? `, … (${ranks.length.toLocaleString("en")} in all)` : "");
}

export function rankList(ranks: number[], most = 4): string {
  return `${ranks.length === 1 ? "rank" : "ranks"} ${ranges(ranks, most)}`;
}

export function capitalised(text: string): string {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function duration(ms: number): string {
  if (!Number.isFinite(ms)) return "–";
  if (ms === 0) return "0";
  if (ms < 1) return `${(ms * 1000).toFixed(0)} µs`;
  if (ms < 1000) return `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(1)} s`;
  return `${Math.floor(ms / 60_000)} min ${Math.floor(ms / 1000) % 60} s`;
}

/** A time since the recording began, with as many digits as tell apart times `step` apart. */
export function instant(ms: number, step = 0.001): string {
  if (Number.isNaN(ms)) return "–";
  return `${(ms / 1000).toFixed(Math.min(9, Math.max(0, Math.ceil(3 - Math.log10(step) - 1e-9))))} s`;
}

export function size(bytes: number): string {
  return bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(0)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

export function numbered(op: string, seq: number): string {
  return seq ? `${op} #${seq}` : op;
}

export function waitSentence(wait: Wait): string {
  const subject = capitalised(rankList(wait.ranks));
  const one = wait.ranks.length === 1;
  const operation = numbered(wait.op, wait.seq);
  if (!wait.waits_for.length) return `${subject} ${one ? "is" : "are"} in ${operation}`;
  return `${subject} ${one ? "waits" : "wait"} for ${rankList(wait.waits_for)} in ${operation}`;
}

function tensors(shapes: number[][], dtypes: string[]): string {
  const all = shapes.map((shape, index) => `${dtypes[index] ?? dtypes[0] ?? ""}[${shape.join(", ")}]`);
  if (all.length > 1 && all.every((tensor) => tensor === all[0])) return `${all.length} × ${all[0]}`;
  return all.slice(0, 8).join(", ") + (all.length > 8 ? `, … (${all.length} tensors)` : "");
}

/** "float32[4, 8], sum". */
export function argumentsOf(signature: Signature): string {
  const inputs = tensors(signature.input_shapes, signature.input_dtypes);
  const outputs = tensors(signature.output_shapes, signature.output_dtypes);
  const list = (name: string, values: number[]) =>
    values.length > 0 && `${name} [${values.slice(0, 16).join(", ")}${values.length > 16 ? ", …" : ""}]`;
  return [
    inputs && outputs && inputs !== outputs ? `${inputs} → ${outputs}` : inputs || outputs,
    signature.reduce_op,
    signature.root !== NONE && `root ${signature.root}`,
    signature.peer !== NONE && `${signature.op === "send" ? "to" : "from"} rank ${signature.peer}`,
    signature.tag !== 0 && `tag ${signature.tag}`,
    list("sends", signature.input_splits),
    list("expects", signature.output_splits),
    signature.members.length > 0 && rankList(signature.members),
  ]
    .filter(Boolean)
    .join(", ");
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
