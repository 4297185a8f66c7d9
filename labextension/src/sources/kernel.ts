/** Jobs and recordings, through widget messages. nbflight/notebook/widget.py is the other side. */

import type { AnyModel } from "@anywidget/types";
import type { Update } from "../data/wire";
import type { Source } from "./source";

export type Model = AnyModel<{ job?: string; first?: Update }>;

interface Message {
  request?: string;
  result?: unknown;
  error?: string;
  update?: Update;
  serial?: number;
  ended?: boolean;
}

export function ask<Result>(model: Model, name: string, ...values: unknown[]): Promise<Result> {
  const request = Math.random().toString(36);
  return new Promise((resolve, reject) => {
    const listen = (message: Message) => {
      if (message.request !== request) return;
      model.off("msg:custom", listen);
      if (message.error) reject(new Error(message.error));
      else resolve(message.result as Result);
    };
    model.on("msg:custom", listen);
    model.send({ request, name, arguments: values });
  });
}

export function replaySource(model: Model, first: Update): Source {
  return { start: (sink) => sink.update(first), moment: (at) => ask(model, "view", { at }) };
}

export function pushedSource(model: Model): Source {
  return {
    queued: true,
    commands: { dump: () => ask(model, "dump"), abort: () => ask(model, "abort") },
    start(sink) {
      const startOver = () => ask(model, "hello", true).then((running) => running || sink.ended());
      let expected: number | undefined;
      const listen = ({ update, serial = 0, ended }: Message) => {
        if (ended) sink.ended();
        if (!update) return;
        // Changes make sense only on top of all the earlier ones.
        const usable = update.reset || serial === expected;
        if (usable) sink.update(update);
        else if (expected !== undefined) startOver();
        expected = usable ? serial + 1 : undefined;
      };
      model.on("msg:custom", listen);
      sink.signal.addEventListener("abort", () => model.off("msg:custom", listen));
      startOver();
    },
  };
}
