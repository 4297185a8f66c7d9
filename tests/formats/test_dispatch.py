import pytest

import nbflight
from tests.formats.pytorch.dumps import save, skipped

LINES = ["Traceback (most recent call last):", "Begin", "[rank0]: timed out", "(worker pid=7) timed out"]


@pytest.mark.parametrize("line", LINES)
def test_a_text_file_is_called_one(line, tmp_path):
    (tmp_path / "job.log").write_text(f"{line}\n" * 100)
    with pytest.raises(nbflight.FlightError, match=r"job\.log is text, but shows no"):
        nbflight.load(tmp_path / "job.log")


def test_a_log_among_dumps_is_passed_over(tmp_path):
    (save(tmp_path, skipped()) / "job.log").write_text("Traceback (most recent call last):\n")
    recording = nbflight.load(*tmp_path.iterdir())
    assert (recording.world_size, recording.job.notes) == (4, [])
