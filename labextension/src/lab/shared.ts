/** The page's own copies of the packages that the extension imports. build.js points those imports here. */
export const shared = new Map<string, unknown>();

export const SHARED_PACKAGES = [
  "@jupyterlab/application",
  "@jupyterlab/apputils",
  "@jupyterlab/docregistry",
  "@jupyterlab/notebook",
  "@jupyterlab/rendermime",
  "@jupyterlab/statusbar",
  "@jupyterlab/ui-components",
  "@lumino/widgets",
];
