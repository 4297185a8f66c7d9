"""Files that a release wrote, of real jobs. They must open whole in every later release."""

import json
import zipfile
from pathlib import Path

import pytest

import nbflight
from nbflight.formats import nbflight_file

VERSION_1 = Path(__file__).parent / "version_1"
VERDICTS = {
    "missing": ("fault", [("missing", [1])]),
    "raised": ("fault", [("raised", [2])]),
    "killed": ("fault", [("dead", [0])]),
    "mismatch": ("fault", [("mismatch", [1])]),
    "failed_exit": ("healthy", []),
    "interrupted": ("healthy", []),
}


def contains(new, old):
    if isinstance(old, dict):
        return all(key in new and contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


@pytest.mark.parametrize("name", VERDICTS)
def test_it_has_the_verdict_that_the_release_gave(name):
    diagnosis = nbflight.load(VERSION_1 / f"{name}.nbflight").diagnose()
    assert (diagnosis.status, [(each.kind, each.culprits) for each in diagnosis.findings]) == VERDICTS[name]


def test_a_failing_exit_status_is_still_noted():
    notes = nbflight.load(VERSION_1 / "failed_exit.nbflight").diagnose().notes
    assert any("status 3" in note for note in notes)


@pytest.mark.parametrize("path", sorted(VERSION_1.iterdir()), ids=lambda path: path.stem)
def test_writing_it_again_loses_nothing(path, tmp_path):
    nbflight_file.write(nbflight.load(path), tmp_path / path.name)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / path.name) as new:
        documents = [json.loads(archive.read("recording.json")) | {"version": 0} for archive in (new, old)]
        assert contains(*documents)
        for column in set(old.namelist()) - {"recording.json"}:
            assert new.read(column) == old.read(column)
