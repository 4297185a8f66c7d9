/** Jobs and files, through the Jupyter server extension. */

import type { Update } from "../data/wire";
import { messageOf } from "../view/words";
import { pause, type Sink, type Source } from "./source";

const POLL_MS = 250;
const RETRY_MS = 1500;
const GONE = 410;

class Refusal extends Error {
  constructor(
    message: string,
    readonly status: number,
  ) {
    super(message);
  }
}

function pageConfig(): { baseUrl?: string; token?: string } {
  return JSON.parse(document.getElementById("jupyter-config-data")?.textContent ?? "{}");
}

export async function request<Result>(route: string, body?: object): Promise<Result> {
  const { baseUrl, token } = pageConfig();
  if (!baseUrl) throw new Error("This page is not served by Jupyter.");
  // JupyterHub wants one of the two even on a GET.
  const headers = new Headers();
  const xsrf = document.cookie.match(/(?:^|; )_xsrf=([^;]*)/)?.[1];
  if (xsrf) headers.set("X-XSRFToken", xsrf);
  if (token) headers.set("Authorization", `token ${token}`);
  const method = body ? "POST" : "GET";
  const response = await fetch(`${baseUrl}nbflight/${route}`, { method, headers, body: JSON.stringify(body) });
  if (response.ok) return response.json();
  const { message } = await response.json().catch(() => ({}));
  throw new Refusal(message ?? `The Jupyter server answered ${response.status}.`, response.status);
}

export function jobSource(id: string): Source & Required<Pick<Source, "commands">> {
  const route = `jobs/${encodeURIComponent(id)}`;
  return {
    start: (sink) => void poll(`${route}/view`, sink),
    commands: { dump: () => request(`${route}/dump`, {}), abort: () => request(`${route}/abort`, {}) },
  };
}

export function fileSource(path: string): Source {
  return {
    start: (sink) =>
      request<Update>("file", { path })
        .then((update) => sink.update(update))
        .catch((error) => sink.trouble(messageOf(error))),
    moment: (at) => request("file", { path, at }),
  };
}

async function poll(route: string, sink: Sink): Promise<void> {
  let cursor: Update["cursor"] | undefined;
  while (!sink.signal.aborted) {
    try {
      if (sink.visible || !cursor) {
        const update = await request<Update>(route, { cursor });
        sink.update(update);
        cursor = update.cursor;
      }
      await pause(POLL_MS);
    } catch (error) {
      if (error instanceof Refusal && error.status === GONE) return sink.ended();
      sink.trouble(`Connection lost, trying again. ${error instanceof Refusal ? error.message : ""}`);
      await pause(RETRY_MS);
    }
  }
}
