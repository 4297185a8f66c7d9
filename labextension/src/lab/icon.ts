import { LabIcon } from "@jupyterlab/ui-components";

/** Three rows of a timeline, one of which stops short. */
export const icon = new LabIcon({
  name: "nbflight:timeline",
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
    '<path class="jp-icon3 jp-icon-selectable" fill="#616161" ' +
    'd="M2 4h6v4H2zM10 4h12v4H10zM2 10h6v4H2zM2 16h6v4H2zM10 16h12v4H10zM16 9.6l3 4.8h-6z"/></svg>',
});
