"""What a cell adds to the recording of a notebook's ranks."""

import nbflight
from nbflight.protocol.states import OpState
from tests.support.waiting import wait_for


def record(ranks, code, rank=1):
    """Run a cell, and return the recording with that rank's new operations once they have ended."""
    monitor = ranks.monitor()
    before = nbflight.load(monitor.dump()).operations
    ranks.run(code)
    first = before["id"][before["rank"] == rank].max() + 1

    def ended():
        recording = nbflight.load(monitor.dump())
        return recording if (recording.operations["state"] > OpState.STARTED).all() else None

    recording = wait_for(ended, "the operations to end", 20)
    rows = recording.operations
    assert recording.diagnose().status == "healthy", recording.diagnose()
    return recording, rows[(rows["rank"] == rank) & (rows["id"] >= first)]


def signatures(recording, rows):
    return [recording.signatures[index] for index in rows["signature"]]
