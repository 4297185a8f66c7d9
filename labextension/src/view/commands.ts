/** Dump and Abort, with the words that the buttons and the command palette share. */

import type { Commands } from "../sources/data-source";

export async function dump(commands: Commands): Promise<string> {
  return `Dumped to ${(await commands.dump()).path}`;
}

/** Ranks that could not be freed are in the verdict, for as long as that is so. */
export async function abort(commands: Commands): Promise<string> {
  const { dump, dump_problem, stuck } = await commands.abort();
  const done = stuck.length ? "The abort has not freed every rank." : "Aborted.";
  return `${done} ${dump ? `Dumped to ${dump}` : dump_problem}`;
}

export async function dismiss(commands: Commands): Promise<string> {
  await commands.dismiss();
  return "";
}
