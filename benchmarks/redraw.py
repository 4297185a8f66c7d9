"""The view's time to redraw, beside one ``fillRect`` an operation, and its cost over a long job.

python -m benchmarks.redraw
"""

import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbflight.diagnosis.findings import Diagnosis
from nbflight.recording.rewind import time_span
from nbflight.view import BUNDLES, html
from nbflight.view.feed import MAX_OPERATIONS, Feed
from tests.support.browser import chromium, new_page
from tests.support.synthetic import synthetic_recording

FRAMES = 40
# The view does all its work in one animation frame. Reading a pixel back makes the canvas finish too.
TIME_FRAMES = """
window.frameTimes = [];
window.nextFrame = requestAnimationFrame.bind(window);
window.requestAnimationFrame = (draw) => nextFrame(() => {
  const began = performance.now();
  draw();
  document.querySelector("canvas")?.getContext("2d", { alpha: false }).getImageData(0, 0, 1, 1);
  frameTimes.push(performance.now() - began);
});
"""
REDRAW = """async (frames) => {
  for (let frame = 0; frame < frames + 10; frame++) {
    document.querySelector("canvas").dispatchEvent(new KeyboardEvent("keydown", { key: "0" }));
    await new Promise((done) => nextFrame(() => setTimeout(done)));
  }
  return frameTimes.slice(-frames);
}"""
FILL_RECTS = """([ranks, operations]) => Array.from({ length: 5 }, () => {
  const { width, height } = document.querySelector("canvas");
  const context = new OffscreenCanvas(width, height).getContext("2d");
  const began = performance.now();
  for (let rank = 0; rank < ranks; rank++) {
    for (let index = 0; index < operations; index++) {
      context.fillStyle = index % 2 ? "#3577d4" : "#12897b";
      context.fillRect(index * width / operations, rank * height / ranks, width / operations, height / ranks);
    }
  }
  context.getImageData(0, 0, 1, 1);
  return performance.now() - began;
})"""
LIVE_PAGE = """<script id="jupyter-config-data" type="application/json">{"baseUrl": "/"}</script>
<script type="module">
  import widget from "/widget.js";
  widget.render({ model: { get: (name) => ({ job: "job" })[name], on() {}, send() {} }, el: document.body });
</script>"""


def redraw(browser, ranks, operations, unfold=False):
    with tempfile.TemporaryDirectory() as folder, new_page(browser) as page:
        path = Path(folder) / "view.html"
        html.write(synthetic_recording(ranks, operations), path)
        page.add_init_script(TIME_FRAMES)
        page.goto(path.as_uri())
        page.wait_for_selector(".nbf-badge")
        if unfold:
            page.get_by_role("button", name="Unfold ranks").click()
        times = sorted(page.evaluate(REDRAW, FRAMES))
        plain = statistics.median(page.evaluate(FILL_RECTS, [ranks, operations]))
    median, slow = statistics.median(times), times[FRAMES * 9 // 10]
    name = f"{ranks:,} x {operations:,}" + (", unfolded" if unfold else "")
    print(f"{name:24}{median:6.1f} ms (90%: {slow:5.1f} ms); fillRect {plain:6.1f} ms, {plain / median:.1f}x")


class LongJob:
    """Answers for a Jupyter server whose job has done another stretch of operations at each poll."""

    def __init__(self, ranks, stretch):
        self.recording, self.done = synthetic_recording(ranks, stretch), 0
        first, last = time_span(self.recording)
        rows = self.recording.operations
        counts = np.bincount(rows["group"]) // [len(group.ranks) for group in self.recording.groups]
        self._steps = dict.fromkeys(("issued_ns", "started_ns", "ended_ns"), last - first)
        self._steps |= {"id": stretch, "seq": counts[rows["group"]]}
        self._feed = Feed(lambda: (self.recording, Diagnosis("healthy", ranks)), live=True)

    def open_in(self, page):
        """Returns the page's debugger."""
        page.route("**/*", self._serve)  # Every request is answered here: none leaves the browser.
        page.goto("http://nbflight.invalid/")
        return page.context.new_cdp_session(page)

    def wait_until(self, page, operations):
        while self.done < operations:
            page.wait_for_timeout(50)

    def _serve(self, route):
        url = route.request.url
        if url.endswith("/view"):
            route.fulfill(body=json.dumps(self._feed.answer(route.request.post_data_json)))
            self._advance()
        elif url.endswith("/widget.js"):
            route.fulfill(path=BUNDLES / "widget.js")
        else:
            route.fulfill(body="{}" if "/jobs/" in url else LIVE_PAGE, content_type="text/html")

    def _advance(self):
        self.done += len(self.recording.operations)
        for column, step in self._steps.items():
            self.recording.operations[column] += step
        self.recording.job = replace(
            self.recording.job, taken_ns=self.recording.job.taken_ns + self._steps["ended_ns"]
        )


def updates(browser, ranks, stretch):
    """All that the page does for one poll of a job whose window is full: read, arrange and draw."""
    job = LongJob(ranks, stretch)
    with new_page(browser) as page:
        debugger = job.open_in(page)
        debugger.send("Performance.enable", {"timeDomain": "threadTicks"})
        marks = []
        for operations in (2 * MAX_OPERATIONS, 6 * MAX_OPERATIONS):
            job.wait_until(page, operations)
            metrics = {
                each["name"]: each["value"] for each in debugger.send("Performance.getMetrics")["metrics"]
            }
            marks.append((metrics["TaskDuration"], job.done / len(job.recording.operations)))
    seconds, polls = np.diff(marks, axis=0)[0]
    print(f"{ranks:,} live ranks, {stretch} new operations each: {seconds / polls * 1000:.0f} ms an update")


def memory(browser):
    job = LongJob(ranks=8, stretch=2000)
    with new_page(browser) as page:
        debugger = job.open_in(page)
        for operations in range(250_000, 1_000_001, 250_000):
            job.wait_until(page, operations)
            debugger.send("HeapProfiler.collectGarbage")
            usage = debugger.send("Runtime.getHeapUsage")
            size = (usage["usedSize"] + usage["backingStorageSize"]) / 2**20
            elements = page.evaluate("document.querySelectorAll('*').length")
            print(f"after {job.done:9,} operations: {size:5.1f} MiB, {elements} elements")


if __name__ == "__main__":
    with chromium() as chrome:
        redraw(chrome, 8, 2000)
        redraw(chrome, 1024, 200)
        redraw(chrome, 1024, 200, unfold=True)
        updates(chrome, 1024, 50)
        memory(chrome)
