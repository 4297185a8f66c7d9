/** The HTML export. nbflight/formats/html.py writes the page around it. */

import { type Moment, type Update, unpack } from "../data/wire";
import { View } from "../view/view";

const packed = unpack(document.getElementById("recording")?.textContent ?? "");
const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
const { update, moments }: { update: Update; moments: Moment[] } = await new Response(stream).json();

new View(document.body, {
  start: (sink) => sink.update(update),
  moment: async (at) => moments.findLast((moment) => (moment.at ?? 0) <= at) ?? moments[0],
});
