"""``nbflight doctor``."""

import os
import re
import subprocess
import sys
import venv

import pytest

from nbflight.cli.doctor import host
from tests.conftest import HAS_GPU


def doctor(folder, **variables):
    """Its exit status, each subject's result, and its output."""
    (folder / "jobs").mkdir(exist_ok=True)
    environment = os.environ | {"NBFLIGHT_DIR": str(folder / "jobs")} | variables
    command = [sys.executable, "-m", "nbflight", "doctor"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    results = {
        subject.strip(): result
        for result, subject in re.findall(r"^(\w+) +(.{15})", done.stdout, re.MULTILINE)
    }
    return done.returncode, results, done.stdout


def test_a_working_environment_passes(tmp_path, backend):
    variables = {"CUDA_VISIBLE_DEVICES": ""} if backend == "gloo" and HAS_GPU else {}
    status, results, output = doctor(tmp_path, **variables)
    assert (status, results["collective"], results["recording"]) == (0, "ok", "ok"), output
    assert f"two ranks on {backend}" in output
    assert [path.name for path in tmp_path.iterdir()] == ["jobs"]


@pytest.mark.parametrize(
    ("variables", "subject"),
    [
        ({"NBFLIGHT_DIR": "/proc/nowhere"}, "job folder"),
        pytest.param({"NBFLIGHT_STALL_AFTER": "soon"}, "settings", marks=pytest.mark.full),
        pytest.param({"PYTHONPATH": "broken"}, "torch", marks=pytest.mark.full),
    ],
)
def test_a_failure_comes_with_its_fix(tmp_path, variables, subject):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "torch.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    paths = filter(None, [variables.get("PYTHONPATH"), os.environ.get("PYTHONPATH")])
    status, results, output = doctor(tmp_path, **variables | {"PYTHONPATH": os.pathsep.join(paths)})
    assert (status, results[subject]) == (1, "FAIL"), output
    assert re.search(rf"FAIL {subject} .*\n +Fix: ", output)


def test_a_server_in_another_environment_is_named(tmp_path, monkeypatch):
    venv.create(tmp_path)
    (tmp_path / "bin" / "jupyter").touch(0o700)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    (check,) = host.jupyter()
    assert (check.result, f"{tmp_path}/bin/python -m pip" in check.fix) == ("warn", True)
