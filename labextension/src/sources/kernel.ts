/** Jobs and recordings, through widget messages. nbflight/notebook/widget.py is the other side. */

import type { AnyModel } from "@anywidget/types";
import type { KernelMessage, Update, WidgetRequest } from "../data/messages";
import type { DataSource } from "./data-source";

export type Model = AnyModel<{ job?: string; first?: Update }>;

export function ask<Result>(
  model: Model,
  name: WidgetRequest["name"],
  fields: Partial<WidgetRequest> = {},
): Promise<Result> {
  const request: WidgetRequest = {
    request: Math.random().toString(36),
    name,
    query: {},
    inspect: null,
    needs_pushes: false,
    ...fields,
  };
  return new Promise((resolve, reject) => {
    const listen = (message: KernelMessage) => {
      if (message.request !== request.request) return;
      model.off("msg:custom", listen);
      if (message.error) reject(new Error(message.error));
      else resolve(message.result as Result);
    };
    model.on("msg:custom", listen);
    model.send(request);
  });
}

export function replaySource(model: Model, first: Update): DataSource {
  return {
    usesKernel: true,
    start: (listener) => listener.update(first),
    moment: (at) => ask(model, "view", { query: { at } }),
  };
}

export function pushedSource(model: Model): DataSource {
  return {
    usesKernel: true,
    commands: {
      dump: () => ask(model, "dump"),
      abort: () => ask(model, "abort"),
      dismiss: () => ask(model, "dismiss"),
    },
    inspect: (inspect) => ask(model, "inspect", { inspect }),
    start(listener) {
      const startOver = () =>
        ask(model, "hello", { needs_pushes: true }).then((running) => running || listener.ended());
      let expected: number | undefined;
      const listen = ({ update, serial = 0, ended }: KernelMessage) => {
        if (ended) listener.ended();
        if (!update) return;
        // An update holds only changes, so it is of no use if an earlier one was missed.
        const usable = update.reset || serial === expected;
        if (usable) listener.update(update);
        else if (expected !== undefined) startOver();
        expected = usable ? serial + 1 : undefined;
      };
      model.on("msg:custom", listen);
      listener.signal.addEventListener("abort", () => model.off("msg:custom", listen));
      startOver();
    },
  };
}
