from pathlib import Path

import pytest

import nbflight
from nbflight.formats import nbflight_file, version_1
from nbflight.protocol.states import RankState
from nbflight.recording.model import Change, Job, Rank, Recording


@pytest.mark.parametrize(
    ("state", "detail", "fields"),
    [
        ("raised", "KeyError: 'x'", ("KeyError", None)),
        ("raised", "KeyboardInterrupt", ("KeyboardInterrupt", None)),
        ("raised", "nbflight.errors.Aborted: by the user", ("Aborted", None)),
        ("raised", "RuntimeError: worker is killed by SIGBUS", ("RuntimeError", None)),
        ("dead", "killed by SIGTERM", ("", -15)),
        ("dead", "killed by signal 40", ("", -40)),
        ("dead", "killed by SIGNOTHING", ("", None)),
        ("dead", "its heartbeat stopped 2.0 s before the job's end", ("", None)),
        ("exited", "exited with status 3", ("", 3)),
        ("exited", "", ("", None)),
    ],
)
def test_the_fields_are_read_from_the_sentence(state, detail, fields):
    state = RankState(state)
    old = Recording(Job(), [Rank(0, state=state, detail=detail)], changes=[Change(1, 0, state, detail)])
    new = version_1.migrate(old)
    assert [(it.error_type, it.returncode) for it in (*new.ranks, *new.changes)] == [fields] * 2


def test_a_released_file_is_migrated():
    assert nbflight.load(Path(__file__).parent / "version_1/killed.nbflight").ranks[0].returncode == -9


def test_a_current_file_keeps_its_fields_whatever_the_sentence_says(tmp_path):
    rank = Rank(0, state=RankState.DEAD, detail="killed by SIGTERM", returncode=-11)
    nbflight_file.write(Recording(Job(), [rank]), tmp_path / "a.nbflight")
    assert nbflight.load(tmp_path).ranks == [rank]
