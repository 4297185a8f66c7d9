/** Dump and Abort, with the words that the buttons and the command palette share. */

import type { Commands } from "../sources/data-source";

export const ABORT_WARNING =
  "nbflight dumps the job, frees every rank and raises Aborted in it. " +
  "A notebook's ranks keep their variables. A script ends, unless it catches the error.";

export async function dump(commands: Commands): Promise<string> {
  return `Dumped to ${(await commands.dump()).path}`;
}

export async function abort(commands: Commands): Promise<string> {
  const { dump, dump_problem, stuck } = await commands.abort();
  const left = stuck.slice(0, 8).map(({ rank, why }) => `Rank ${rank} could not be freed: ${why}.`);
  return ["Aborted.", ...left, dump ? `Dumped to ${dump}` : dump_problem].join(" ");
}
