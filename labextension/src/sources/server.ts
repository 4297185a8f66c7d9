/** Jobs and files, through the Jupyter server extension. */

import type { Cursor, ErrorReply, InspectQuery, Query, Update } from "../data/messages";
import { messageOf } from "../view/format";
import { type DataListener, type DataSource, pause } from "./data-source";

const POLL_MS = 250;
const RETRY_MS = 1500;
const NOT_FOUND = 404;
const GONE = 410;

class HttpError extends Error {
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

export async function request<Result>(route: string, body?: Query | InspectQuery): Promise<Result> {
  const { baseUrl, token } = pageConfig();
  if (!baseUrl) throw new Error("This page is not served by Jupyter.");
  // JupyterHub wants one of the two even on a GET.
  const headers = new Headers();
  const xsrf = document.cookie.match(/(?:^|; )_xsrf=([^;]*)/)?.[1];
  if (xsrf) headers.set("X-XSRFToken", xsrf);
  if (token) headers.set("Authorization", `token ${token}`);
  const method = body ? "POST" : "GET";
  const options = { method, headers, body: JSON.stringify(body) };
  const response = await fetch(`${baseUrl}nbflight/${route}`, options).catch(() => {
    throw new Error("The Jupyter server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response.json();
  const { message }: Partial<ErrorReply> = await response.json().catch(() => ({}));
  throw new HttpError(message ?? `The Jupyter server answered ${response.status}.`, response.status);
}

/** Why the server cannot show a kernel's job, and what would change that. */
export function whyNotServed(error: unknown): string {
  if (!pageConfig().baseUrl)
    return "This page is not served by Jupyter, so nbflight's server extension cannot be used.";
  const status = error instanceof HttpError ? error.status : 0;
  if (status === GONE) {
    return "The Jupyter server cannot see this job. The kernel must run on its machine, in its container, as the same user and with the same NBFLIGHT_DIR.";
  }
  if (status === NOT_FOUND) {
    return "nbflight is in the kernel's environment, but not in the Jupyter server's. Install it there too, and restart the server. `nbflight doctor` gives the command.";
  }
  return `nbflight's server extension does not answer. ${messageOf(error)}`;
}

export function jobSource(id: string): DataSource & Required<Pick<DataSource, "commands">> {
  const route = `jobs/${encodeURIComponent(id)}`;
  return {
    start: (listener) => void poll(`${route}/view`, listener),
    moment: (at) => request(`${route}/view`, { at }),
    inspect: (query) => request(`${route}/inspect`, query),
    commands: {
      dump: () => request(`${route}/dump`, {}),
      abort: () => request(`${route}/abort`, {}),
      dismiss: () => request(`${route}/dismiss`, {}),
    },
  };
}

/** The path is asked for each time, since the file can be renamed. */
export function fileSource(path: () => string): DataSource {
  return {
    start: (listener) =>
      request<Update>("file", { path: path() })
        .then((update) => listener.update(update))
        .catch((error) => listener.failed(messageOf(error))),
    moment: (at) => request("file", { path: path(), at }),
  };
}

async function poll(route: string, listener: DataListener): Promise<void> {
  let cursor: Cursor | undefined;
  while (!listener.signal.aborted) {
    try {
      if (listener.visible || !cursor) {
        const update = await request<Update>(route, { cursor });
        listener.update(update);
        if (!update.live) return;
        cursor = update.cursor;
      }
      await pause(POLL_MS);
    } catch (error) {
      if (error instanceof HttpError && error.status === GONE) return listener.ended();
      listener.failed(`Connection lost, trying again. ${messageOf(error)}`);
      await pause(RETRY_MS);
    }
  }
}
