"""The card that shows new faults or warnings in the cell in which they appear."""

from __future__ import annotations

import html
from collections.abc import Mapping

from nbflight.diagnosis.findings import Diagnosis
from nbflight.diagnosis.report import describe_findings

MIME_TYPE = "application/vnd.nbflight.card+json"  # JupyterLab draws this one, with Dump and Abort.
_STYLE = "border-left: 4px solid {}; padding: 6px 10px; font-size: 13px"


def card(diagnosis: Diagnosis, job_id: str, epoch: int, cell_ids: Mapping[int, str]) -> dict[str, object]:
    """``epoch`` counts the aborts so far. ``cell_ids`` has the front end's id for each execution count."""
    from nbflight.view import encoding, messages  # Late, since they need NumPy.

    shown = encoding.verdict(diagnosis)
    cells = {
        frame["cell"]
        for finding in shown["findings"]
        for frame in finding["frames"] + finding["cause_frames"]
    }
    marks = [
        messages.Mark(time=None, kind="cell", text=cell_ids[number], number=number, rank=-1)
        for number in cell_ids.keys() & cells
        if number
    ]
    text = describe_findings(diagnosis.findings)
    style = _STYLE.format("#c8202f" if diagnosis.status == "fault" else "#8f5a00")
    summary, _, rest = map(html.escape, text.partition("\n"))
    body = f'<pre style="white-space: pre-wrap">{rest}</pre>'
    return {
        MIME_TYPE: messages.Card(job=job_id, epoch=epoch, diagnosis=shown, marks=marks),
        "text/html": f'<details style="{style}"><summary>{summary}</summary>{body}</details>',
        "text/plain": text,
    }
