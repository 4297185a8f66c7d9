"""One self-contained page: the view, a recording, and its findings at chosen moments."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
import os
from html import escape

from nbflight.diagnosis.report import describe
from nbflight.formats.atomic import replacing
from nbflight.formats.progress import Progress, no_progress
from nbflight.recording.model import Recording
from nbflight.recording.rewind import time_span
from nbflight.view import BUNDLES
from nbflight.view.feed import Feed
from nbflight.view.messages import Export
from nbflight.view.moments import key_moments

# The policy lets the page make no request, and run no script but its own.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>{title}</title>
<body>
<pre class="nbflight-verdict" style="white-space: pre-wrap">{verdict}</pre>
<script id="recording" type="application/octet-stream">{recording}</script>
<script type="module">{script}</script>
</html>
"""


def write(recording: Recording, path: str | os.PathLike[str], progress: Progress = no_progress) -> None:
    feed = Feed.of(recording)
    diagnosis = feed.snapshot()[1]
    origin_ns = time_span(recording)[0]
    times = [(time_ns - origin_ns) / 1e6 for time_ns in key_moments(recording, diagnosis)]
    contents: Export = {"update": feed.update(), "moments": []}
    for done, time in enumerate(times):
        progress(done / len(times))
        contents["moments"].append(feed.moment(time))
    script = (BUNDLES / "page.js").read_bytes()
    page = _PAGE.format(
        digest=base64.b64encode(hashlib.sha256(script).digest()).decode(),
        title=escape(f"{recording.job.name or 'A job'} - nbflight"),
        verdict=escape(describe(diagnosis)),
        recording=base64.b64encode(gzip.compress(json.dumps(contents).encode(), 6, mtime=0)).decode(),
        script=script.decode(),
    )
    with replacing(path) as file:
        file.write(page.encode(errors="backslashreplace"))
