"""The gradient norms that a browser plots."""

from __future__ import annotations

from nbflight.diagnosis.findings import Diagnosis
from nbflight.recording.model import Recording
from nbflight.view.messages import GradientNorms

MAX_RANKS = 12


def norms(recording: Recording, diagnosis: Diagnosis, origin_ns: int) -> list[GradientNorms] | None:
    """Those of the latest training. In a large job: of the ranks that findings name, and then the first."""
    checked = {rank.rank: rank.values for rank in recording.ranks if rank.values and rank.values.checks}
    if not checked:
        return None
    named = [rank for finding in diagnosis.findings for rank in finding.culprits[: MAX_RANKS // 2]]
    chosen = list(dict.fromkeys(rank for rank in (*named, *checked) if rank in checked))[:MAX_RANKS]
    series = []
    for rank in sorted(chosen):
        feeds = [feed for feed in checked[rank].feeds if feed.passes]
        passes = (row for feed in feeds if feed.cell == feeds[-1].cell for row in feed.passes)
        # Of several passes in one step, the last has the whole gradient.
        rows = {row.step: row for row in sorted(passes, key=lambda row: (row.norm is None, row.time_ns))}
        if ordered := [row for _, row in sorted(rows.items())]:
            series.append(
                GradientNorms(
                    rank=rank,
                    cell=feeds[-1].cell,
                    is_local=ordered[-1].is_local,
                    steps=[row.step for row in ordered],
                    times=[round((row.time_ns - origin_ns) / 1e6, 1) for row in ordered],
                    norms=[row.norm for row in ordered],
                )
            )
    return series
