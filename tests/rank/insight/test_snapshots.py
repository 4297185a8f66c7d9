import random

import pytest

from nbflight.protocol.messages import Snapshot
from nbflight.rank.insight.snapshots import _fitted
from nbflight.recording.control_flow import Branch, Turn
from nbflight.recording.ring import layout


@pytest.mark.parametrize("seed", range(30))
def test_a_snapshot_fits_its_slot_and_keeps_the_turns_of_as_many_recent_branches_as_fit(seed):
    chance = random.Random(seed)
    turns = [Turn(visit, 1, visit, visit, "größe = 3" * chance.randrange(9)) for visit in range(1, 19)]
    branches = [
        Branch("train.py", line, (0, 18), tuple(turns[: chance.randint(1, 18)]))
        for line in range(chance.choice([0, 5, 400, 1500, 3000]))
    ]
    scopes = [(("train.py", 1, "main", ""), {"x": "y" * chance.choice([9, 12_000])})] * chance.randrange(12)
    fitted = _fitted(Snapshot(question=0, operations=1, scopes=scopes, branches=branches, worker_stack=[]))
    room = layout.SLOT_BYTES - len(layout.to_piece(layout.encode(fitted), 0))
    assert room >= 0
    if fitted["branches"] is None:
        assert len(branches) >= 400 or len(layout.encode(scopes)) > 60_000
        return
    kept = sum(each[-1] for each in fitted["branches"])
    assert fitted["scopes"] == scopes
    assert fitted["branches"] == branches[:kept] + [(*each[:3], (), False) for each in branches[kept:]]
    assert kept == len(branches) or room < len(layout.encode(branches[kept])) + 3 * kept
