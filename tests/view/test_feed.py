import base64
import json
import random
from dataclasses import replace

import numpy as np
import pytest

from nbflight.diagnosis.verdict import diagnose
from nbflight.errors import FlightError
from nbflight.recording.rewind import rewind, time_span
from nbflight.view import catalog, feed
from nbflight.view.feed import Feed
from nbflight.view.moments import MAX_MOMENTS, key_moments
from tests.support.synthetic import synthetic_recording

TYPES = {"rank": "<i4", "id": "<f8", "state": "u1", "signature": "<i4", "stack": "<i4", "issued": "<f8"}


class Browser:
    """Follows a job that a test moves on by setting ``recording``."""

    def __init__(self, recording):
        self.recording, self.cursor = recording, None
        self.feed = Feed(lambda: (self.recording, diagnose(self.recording)), live=True)

    def poll(self):
        update = json.loads(json.dumps(self.feed.answer({"cursor": self.cursor}), allow_nan=False))
        if update["reset"]:
            self.entries, self.operations = [], {}
        self.cursor = update["cursor"]
        self.entries += update["entries"]
        for rank, number, state, signature, stack, _ in rows_of(update):
            self.operations[rank, number] = (
                state,
                self.entries[signature]["op"],
                self.entries[stack][1]["line"],
            )
        return update


def rows_of(update):
    columns = [
        np.frombuffer(base64.b64decode(update["operations"][name]), kind) for name, kind in TYPES.items()
    ]
    return list(zip(*(column.tolist() for column in columns), strict=True))


def contents(recording):
    rows = recording.operations[["rank", "id", "state", "signature", "stack"]].tolist()
    return {
        (rank, number): (state, recording.signatures[signature].op, recording.stacks[stack][1].line)
        for rank, number, state, signature, stack in rows
    }


def renumbered(recording):
    operations = recording.operations.copy()
    operations["signature"] = len(recording.signatures) - 1 - operations["signature"]
    operations["stack"] = len(recording.stacks) - 1 - operations["stack"]
    return replace(
        recording, operations=operations, signatures=recording.signatures[::-1], stacks=recording.stacks[::-1]
    )


@pytest.mark.parametrize("seed", range(5))
def test_changes_add_up_to_the_recording_though_its_tables_are_renumbered(seed):
    final, chance = synthetic_recording(3, 60, "deadlock", seed), random.Random(seed)
    first, last = time_span(final)[0], int(final.operations["issued_ns"].max())
    browser = Browser(rewind(final, first))
    for time_ns in sorted(chance.randrange(first, last) for _ in range(25)):
        past = rewind(final, time_ns)
        browser.recording = renumbered(past) if chance.random() < 0.5 else past
        browser.poll()
        assert browser.operations == contents(past)


def test_a_hung_job_sends_nothing_twice():
    browser = Browser(synthetic_recording(4, 100, "missing"))
    assert len(rows_of(browser.poll())) == 399
    update = browser.poll()
    assert (rows_of(update), update["entries"], update["sections"]) == ([], [], {})


def test_only_the_latest_operations_and_the_evidence_are_sent(monkeypatch):
    monkeypatch.setattr(feed, "MAX_OPERATIONS", 200)
    recording = synthetic_recording(4, 300)
    recording.operations["signature"][7] = 5  # Rank 0's eighth operation had another size, and completed.
    sent = {row[:2] for row in rows_of(Feed.of(recording).answer({}))}
    assert {(rank, number) for rank in range(4) for number in range(250, 300)} | {(0, 7)} <= sent
    assert len(sent) <= 204


def test_times_keep_their_microseconds():
    recording = synthetic_recording(2, 8)
    issued = np.array([row[-1] for row in rows_of(Feed.of(recording).answer({}))])
    assert (
        np.round(issued * 1e6).tolist()
        == (recording.operations["issued_ns"] - time_span(recording)[0]).tolist()
    )


def test_a_new_attempt_and_a_new_monitor_start_over():
    browser = Browser(synthetic_recording(2, 40))
    browser.poll()
    browser.recording = synthetic_recording(2, 8)
    browser.recording.job.attempt = 1
    assert browser.poll()["reset"]
    assert browser.operations == contents(browser.recording)
    browser.feed = Browser(browser.recording).feed
    assert browser.poll()["reset"]


def test_shapes_that_keep_changing_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(catalog, "MIN_CAPACITY", 60)
    browser = Browser(synthetic_recording(2, 8))
    for step in range(40):
        recording = browser.recording
        recording.operations["id"] += 8
        recording.signatures = [call._replace(input_shapes=((step,),)) for call in recording.signatures]
        browser.poll()
        assert len(browser.entries) < 80
        assert contents(recording).items() <= browser.operations.items()


@pytest.mark.parametrize("query", [{"at": "soon"}, {"at": float("inf")}, {"at": None}, {"cursor": 3}])
def test_a_bad_query_is_refused(query):
    with pytest.raises(FlightError, match="cannot be answered"):
        Feed.of(synthetic_recording(2, 8)).answer(query)


def test_an_export_has_the_moment_when_a_wait_becomes_a_hang():
    recording = synthetic_recording(4, 40, "missing")
    diagnosis = diagnose(recording)
    moments = key_moments(recording, diagnosis)
    verdict_ns = next(time_ns for time_ns in moments if diagnose(rewind(recording, time_ns)).findings)
    assert len(moments) <= MAX_MOMENTS
    assert verdict_ns - diagnosis.findings[0].since_ns == pytest.approx(5e9, abs=5e6)
