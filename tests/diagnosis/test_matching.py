"""The cases that the browser's copy of the matching rule is held to as well.

In the file, ``group`` is an index into ``groups``, and ``state`` and ``flags`` are as in docs/file-format.md.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from nbflight.recording.matching import match_numbers, takes_part
from nbflight.recording.model import OPERATION, Group, Job, Rank, Recording, Signature

VECTORS = json.loads(Path(__file__).with_name("matching_vectors.json").read_text())


def recording_of(vector):
    calls = vector["operations"]
    operations = np.zeros(len(calls), OPERATION)
    for column in ("rank", "id", "group", "seq", "flags", "state"):
        operations[column] = [call[column] for call in calls]
    operations["signature"] = range(len(calls))
    return Recording(
        Job(),
        [Rank(rank) for rank in range(operations["rank"].max() + 1)],
        [Group(group["name"], ranks=tuple(group["ranks"])) for group in vector["groups"]],
        [Signature(call["op"], peer=call["peer"], tag=call["tag"]) for call in calls],
        operations=operations,
    )


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_operations_match_as_the_vectors_say(vector):
    recording = recording_of(vector)
    counted = takes_part(recording.operations)
    matches = defaultdict(list)
    for call, number in zip(recording.operations[counted], match_numbers(recording)[counted], strict=True):
        matches[number].append([call["rank"], call["id"]])
    assert sorted(matches.values()) == sorted(vector["matches"])
