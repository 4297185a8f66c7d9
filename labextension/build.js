// Builds the bundles, which are committed so that installing needs no Node.
// With --check it writes nothing, and fails if a committed one differs from what its source gives.

import { mkdir, readFile, writeFile } from "node:fs/promises";
import { dirname, relative } from "node:path";
import { build } from "esbuild";

const common = { bundle: true, minify: true, write: false, target: ["chrome112", "firefox121", "safari16.5"] };

/** A style sheet is imported as one string, so that each bundle is one file. */
const stylesAsText = {
  name: "styles-as-text",
  setup(bundler) {
    bundler.onLoad({ filter: /\.css$/ }, async ({ path }) => {
      const { outputFiles } = await build({ ...common, entryPoints: [path] });
      return { contents: outputFiles[0].text, loader: "text" };
    });
  },
};

/** JupyterLab's packages are the page's own copies: see src/entries/lab.ts. */
const sharedWithLab = {
  name: "shared-with-lab",
  setup(bundler) {
    bundler.onResolve({ filter: /^@(jupyterlab|lumino)\// }, ({ path }) => ({ path, namespace: "lab" }));
    bundler.onLoad({ filter: /./, namespace: "lab" }, ({ path }) => ({
      contents: `module.exports = require("./src/lab/shared.ts").shared.get(${JSON.stringify(path)});`,
      resolveDir: ".",
    }));
  },
};

async function bundle(entry, outfile, format) {
  const entryPoints = [`src/entries/${entry}.ts`];
  const { outputFiles } = await build({ ...common, entryPoints, format, plugins: [stylesAsText, sharedWithLab] });
  return [outfile, outputFiles[0].text];
}

const { name, version, description, license } = JSON.parse(await readFile("package.json", "utf8"));
const jupyterlab = { extension: true, _build: { load: "static/remoteEntry.js", extension: "./extension" } };
const outputs = [
  await bundle("widget", "../nbflight/view/static/widget.js", "esm"),
  await bundle("page", "../nbflight/view/static/page.js", "esm"),
  await bundle("lab", "prebuilt/static/remoteEntry.js", "iife"),
  ["prebuilt/package.json", `${JSON.stringify({ name, version, description, license, jupyterlab }, null, 2)}\n`],
];

for (const [path, text] of outputs) {
  if (!process.argv.includes("--check")) {
    await mkdir(dirname(path), { recursive: true });
    await writeFile(path, text);
  } else if (text !== (await readFile(path, "utf8"))) {
    console.error(`${relative("..", path)} does not match its source: run "npm run build" in labextension/`);
    process.exitCode = 1;
  }
}
