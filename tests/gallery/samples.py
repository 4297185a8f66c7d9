"""Makes notebooks/dumps/ from the dumps that the gallery's tests keep on a machine with a GPU.

    NBFLIGHT_KEEP_DUMPS=FOLDER pytest tests/gallery -m nccl
    python -m tests.gallery.samples FOLDER

Each is cut to its own program and that program's frames, and loses the host's name and its folders.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import nbflight
from nbflight.formats import nbflight_file
from nbflight.formats.redaction import without_folders
from nbflight.recording.model import NONE
from tests.support.kernel import REPOSITORY

FOLDER = REPOSITORY / "notebooks" / "dumps"
NAMES = ("stuck_loader", "short_loader", "swapped_groups", "straggler", "in_mid_collective")


def sample(recording, name):
    began_ns = max(mark.time_ns for mark in recording.marks if mark.kind == "cell")
    operations = recording.operations[recording.operations["issued_ns"] >= began_ns]
    used, operations["stack"] = np.unique(operations["stack"], return_inverse=True)
    groups = np.unique(operations["group"])
    progress = recording.progress[np.isin(recording.progress["group"], groups)]
    for table in (operations, progress):
        table["group"] = np.searchsorted(groups, table["group"])
    return replace(
        recording,
        job=replace(recording.job, id=name, name=name),
        ranks=[
            replace(rank, host="gpu-host", stack=plain(rank.stack), native_stack=())
            for rank in recording.ranks
        ],
        groups=[recording.groups[index]._replace(epoch=0) for index in groups],
        stacks=[() if index == NONE else plain(recording.stacks[index]) for index in used],
        operations=operations,
        progress=progress,
        changes=[
            each._replace(stack=plain(each.stack)) for each in recording.changes if each.time_ns >= began_ns
        ],
        marks=[mark for mark in recording.marks if mark.time_ns == began_ns],
    )


def plain(stack):
    end = max((index + 1 for index, frame in enumerate(stack) if frame.cell), default=0)
    return tuple(frame._replace(file=without_folders(frame.file)) for frame in stack[:end])


if __name__ == "__main__":
    for name in NAMES:
        kept = nbflight.load(Path(sys.argv[1]) / f"nccl-{name}.nbflight")
        nbflight_file.write(sample(kept, name), FOLDER / f"{name}.nbflight")
