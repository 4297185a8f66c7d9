/**
 * JupyterLab loads a prebuilt extension as a Module Federation container: an object with `init` and `get`.
 * This one has no packages of its own to share, so those two functions are all that it takes.
 */

import { SHARED_PACKAGES, shared } from "../lab/shared";

type Scope = Record<string, Record<string, { get(): Promise<() => unknown>; loaded?: unknown }>>;

let scope: Scope = {};

const container = {
  init(offered: Scope) {
    scope = offered;
  },
  async get() {
    for (const name of SHARED_PACKAGES) {
      const versions = Object.values(scope[name]);
      shared.set(name, (await (versions.find(({ loaded }) => loaded) ?? versions[0]).get())());
    }
    const { plugin } = await import("../lab/plugin"); // Its imports need the shared packages above.
    return () => ({ __esModule: true, default: plugin });
  },
};

const page = window as { _JUPYTERLAB?: object };
page._JUPYTERLAB = Object.assign(page._JUPYTERLAB ?? {}, { nbflight: container });
