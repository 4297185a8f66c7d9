import type { Moment, Update } from "../data/wire";

export interface AbortResult {
  dump: string | null;
  /** Why there is no dump. */
  dump_problem: string;
  stuck: { rank: number; why: string }[];
}

export interface Commands {
  dump(): Promise<{ path: string }>;
  abort(): Promise<AbortResult>;
}

/** The view, as a source sees it. */
export interface Sink {
  update(update: Update): void;
  /** Updates have stopped, until the next one arrives. */
  trouble(message: string): void;
  /** There will be no more updates. */
  ended(): void;
  readonly visible: boolean;
  readonly signal: AbortSignal;
}

/** Where a view's data comes from. */
export interface Source {
  start(sink: Sink): void;
  /** Of a recording: how things stood at a time. */
  moment?(at: number): Promise<Moment>;
  /** Of a running job. */
  commands?: Commands;
  /** Its commands go through the kernel, which does not hear them while a cell runs. */
  queued?: boolean;
}

export function pause(ms: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, ms));
}
