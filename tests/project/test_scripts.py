"""The set-up scripts' choice of torch. They run in a copy, where nvidia-smi, pip and uv are made up."""

import os
import shutil
import subprocess

import pytest

from tests.support.kernel import REPOSITORY

LOG = 'echo "$(basename "$0") $*" >> "$CALLS"\n'
# Its index has torch 9.1 for Python 3.10 and 3.11, and torch 9.2 for 3.12 to 3.17.
UV = """
case "$*" in
  "pip compile"*3.1[01]\\ *) echo torch==9.1.0 ;;
  "pip compile"*3.1[2-7]\\ *) echo torch==9.2.0 ;;
  "pip compile"*) echo "error: ${FAILURE:-No solution found when resolving dependencies}" >&2; exit 1 ;;
  "python find"*) echo "python${!#}" ;;
  venv*) mkdir -p "${!#}" ;;
esac
"""


class Checkout:
    def __init__(self, root):
        self.root = root
        shutil.copytree(REPOSITORY / "scripts", root / "scripts")
        (root / "labextension/prebuilt").mkdir(parents=True)
        (root / "pyproject.toml").touch()
        self.program("bin/uv", LOG + UV)
        self.program(".venv/bin/python", LOG)
        self.show_gpus("", status=127)

    def program(self, name, code):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/usr/bin/env bash\n{code}")
        path.chmod(0o755)

    def show_gpus(self, text, status=0):
        self.program("bin/nvidia-smi", f"echo '{text}'; exit {status}")

    def run(self, script, *arguments, **variables):
        calls = self.root / "calls"
        calls.write_text("")
        path = f"{self.root / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self.done = subprocess.run(
            [self.root / "scripts" / script, *arguments],
            env=os.environ | variables | {"PATH": path, "CALLS": str(calls)},
            capture_output=True,
            text=True,
            check=False,
        )
        return calls.read_text().splitlines()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def torch_installs(calls):
    return [call for call in calls if " install " in call and " torch" in call]


@pytest.mark.parametrize(
    ("gpus", "status", "installer", "ending"),
    [
        ("", 127, "python", "torch==2.13.0"),
        ("NVIDIA-SMI has failed because it could not communicate", 9, "python", "torch==2.13.0"),
        ("510.47.03, 8.0", 0, "python", "torch==2.13.0"),
        ("580.65.06, 9.0\n580.65.06, 9.0", 0, "python", "torch>=2.11"),
        ("535.104.05, 8.0", 0, "uv", "--torch-backend cu126 torch>=2.11"),
        ("570.86, 10.0", 0, "uv", "--torch-backend cu128 torch>=2.11"),
        ("580.65.06, 7.0\n580.65.06, 8.0", 0, "uv", "--torch-backend cu126 torch>=2.11"),
    ],
)
def test_setup_installs_a_torch_that_suits_the_driver_and_the_gpus(checkout, gpus, status, installer, ending):
    checkout.show_gpus(gpus, status)
    (call,) = torch_installs(checkout.run("setup", "test"))
    assert call.startswith(installer)
    assert call.endswith(ending)
    assert ("too old" in checkout.done.stderr) == gpus.startswith("510")
    assert checkout.run("setup", "test") == []


def test_the_cpu_build_is_replaced_once_there_is_a_gpu(checkout):
    checkout.run("setup", "test")
    checkout.show_gpus("580.65.06, 9.0")
    uninstall, install, *_ = checkout.run("setup", "test")
    assert " uninstall " in uninstall
    assert install.endswith("torch>=2.11")
    assert torch_installs(checkout.run("setup", "lab,pandas")) == []


def test_setup_says_so_if_the_torch_that_it_got_cannot_use_the_gpu(checkout):
    checkout.show_gpus("580.65.06, 9.0")
    checkout.program(".venv/bin/python", '[[ "$*" != *is_available* ]]')
    checkout.run("setup", "test")
    assert "cannot use this machine's GPU" in checkout.done.stderr


def test_the_newest_torch_and_python_come_from_the_index(checkout):
    *_, make, install = checkout.run("setup-release", "newest")
    assert "--python python3.17 " in make
    assert " torch==9.2.0 " in install
    assert torch_installs(checkout.run("setup-release", "newest")) == []


def test_a_failing_index_is_not_taken_for_the_end_of_the_releases(checkout):
    assert torch_installs(checkout.run("setup-release", "newest", FAILURE="connection reset")) == []
    assert checkout.done.returncode == 1
    assert "connection reset" in checkout.done.stderr
