import type { DataSource } from "../sources/data-source";
import { ask, type Model, pushedSource, replaySource } from "../sources/kernel";
import { jobSource, request, whyNotServed } from "../sources/server";
import { View } from "../view/view";

async function sourceFor(model: Model): Promise<DataSource> {
  const first = model.get("first");
  if (first) return replaySource(model, first);
  const job = model.get("job") ?? "";
  try {
    await request(`jobs/${encodeURIComponent(job)}`);
  } catch (error) {
    return { ...pushedSource(model), whyNotServed: whyNotServed(error) };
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
