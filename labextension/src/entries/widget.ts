import type { DataSource } from "../sources/data-source";
import { ask, type Model, pushedSource, replaySource } from "../sources/kernel";
import { jobSource, request } from "../sources/server";
import { View } from "../view/view";

async function sourceFor(model: Model): Promise<DataSource> {
  const first = model.get("first");
  if (first) return replaySource(model, first);
  const job = model.get("job") ?? "";
  try {
    await request(`jobs/${encodeURIComponent(job)}`);
  } catch {
    return pushedSource(model); // No server extension, or the kernel is on another machine.
  }
  void ask(model, "hello");
  return jobSource(job);
}

export default {
  async render({ model, el }: { model: Model; el: HTMLElement }) {
    const view = new View(el, await sourceFor(model));
    return () => view.dispose();
  },
};
