"""``--check-values`` and ``--fail-on warning``, on scripts, Trainer and Lightning."""

import os
import subprocess
from pathlib import Path

import pytest

import nbflight
from nbflight.diagnosis.report import describe
from tests.launch.support import RUN, one_host

FRAMEWORKS = Path(__file__).with_name("frameworks.py")
SAME_SEED = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
for _ in range(6):
    model(torch.randn(4, 8)).sum().backward()
dist.destroy_process_group()
"""


def run(folder, *words, **variables):
    command = [*RUN, "--out", folder / "out", *one_host(), *words]
    ended = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert "no longer checked" not in ended.stderr, ended.stderr
    return ended, nbflight.load(folder / "out").diagnose()


@pytest.mark.parametrize(
    ("options", "variables", "status", "says"),
    [
        (["--check-values", "--fail-on", "warning"], {}, 1, "[same_data]"),
        pytest.param([], {"NBFLIGHT_CHECK_VALUES": "1"}, 0, "[same_data]", marks=pytest.mark.full),
        pytest.param([], {}, 0, "Values were not checked.", marks=pytest.mark.full),
        pytest.param(
            ["--check-values"],
            {"NBFLIGHT_SKIP_CHECKS": "same_data"},
            0,
            "not checked for same_data",
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_warning_fails_a_script_only_if_asked_to(tmp_path, options, variables, status, says):
    (tmp_path / "train.py").write_text(SAME_SEED)
    ended, diagnosis = run(tmp_path, *options, "train.py", **variables)
    assert (ended.returncode, says in ended.stderr, diagnosis.status) == (status, True, "healthy"), (
        ended.stderr
    )
    assert says in describe(diagnosis)


@pytest.mark.full
@pytest.mark.parametrize(
    ("framework", "fault"),
    [
        (it, fault)
        for it in ("trainer", "lightning")
        for fault in ("none", "nonfinite", "diverged", "same_data")
    ]
    + [("lightning", "crossed")],
)
def test_faults_are_found_under_frameworks(tmp_path, backend, framework, fault):
    hidden = {} if backend == "nccl" else {"CUDA_VISIBLE_DEVICES": ""}
    ended, diagnosis = run(tmp_path, "--check-values", FRAMEWORKS, framework, fault, **hidden)
    assert ended.returncode == 0, ended.stderr
    warnings = [each for each in diagnosis.findings if each.kind != "straggler"]
    assert [each.kind for each in warnings] == [fault] * (fault != "none"), describe(diagnosis)
    if fault == "nonfinite":
        assert len(warnings[0].culprits) == 1
        assert any("41" in text.partition("items")[2] for text in warnings[0].details), describe(diagnosis)
    if fault == "diverged":
        assert "learning rate" in warnings[0].details[0], describe(diagnosis)
