/** The table of operations, as one typed array for each column. */

import { COLUMNS } from "./messages";

export type ColumnName = keyof typeof COLUMNS;
export type Columns = { [Name in ColumnName]: InstanceType<(typeof COLUMNS)[Name]> };
export const COLUMN_NAMES = Object.keys(COLUMNS) as ColumnName[];

/** A rank, and the id of one of its operations. */
export type Reference = [rank: number, id: number];

export function decodeBase64(base64: string): ArrayBuffer {
  // Recent browsers have this, and it is many times faster than the loop.
  const { fromBase64 } = Uint8Array as { fromBase64?: (text: string) => Uint8Array<ArrayBuffer> };
  if (fromBase64) return fromBase64(base64).buffer;
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes.buffer;
}

export function makeColumns(contents: (name: ColumnName) => ArrayBuffer): Columns {
  return Object.fromEntries(COLUMN_NAMES.map((name) => [name, new COLUMNS[name](contents(name))])) as Columns;
}
