import type { CommandResults, Inspected, InspectQuery, Moment, Update } from "../data/messages";

export type Commands = { [Name in keyof CommandResults]: () => Promise<CommandResults[Name]> };

/** What a data source reports to. */
export interface DataListener {
  update(update: Update): void;
  /** An update could not be fetched. Later ones may still arrive. */
  failed(message: string): void;
  /** There will be no more updates. */
  ended(): void;
  readonly visible: boolean;
  readonly signal: AbortSignal;
}

/** Where a view's data comes from. */
export interface DataSource {
  start(listener: DataListener): void;
  /** The states and the diagnosis at a time. It is used for a recording, and for a job that has ended. */
  moment?(at: number): Promise<Moment>;
  /** Only for a running job. */
  commands?: Commands;
  /** Only for a running job. */
  inspect?(query: InspectQuery): Promise<Inspected>;
  /** True if requests go to the kernel, which does not answer while a cell runs. */
  usesKernel?: boolean;
  /** For a live job whose data comes through the kernel. */
  whyNotServed?: string;
}

export function pause(ms: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, ms));
}
