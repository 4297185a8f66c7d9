/** The HTML export. nbflight/view/html.py writes the page around it. */

import { decodeBase64 } from "../data/columns";
import type { Export } from "../data/messages";
import { View } from "../view/view";

const packed = decodeBase64(document.getElementById("recording")?.textContent ?? "");
const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
const { update, moments }: Export = await new Response(stream).json();

new View(document.body, {
  start: (listener) => listener.update(update),
  moment: async (at) => moments.findLast((moment) => moment.at <= at) ?? moments[0],
});
