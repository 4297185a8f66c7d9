"""Every program of the gallery, on real ranks, through the real monitor."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import nbflight
from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.rewind import rewind
from tests.gallery.programs import PROGRAMS, SCRIPT, differences, status_of
from tests.gallery.stage import Stage
from tests.support.waiting import wait_for

STALL_S = 1.0
KEPT = os.environ.get("NBFLIGHT_KEEP_DUMPS")

pytestmark = pytest.mark.xdist_group("gallery")


@pytest.fixture(scope="module")
def stage(backend, tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp("gallery"), backend, STALL_S)
    yield stage
    stage.close()


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(stage, name):
    program = PROGRAMS[name]
    if program.needs_gpu and stage.backend != "nccl":
        pytest.skip("only NCCL can show this")
    run = stage.begin(program)
    problems = check_snapshots(run) if name == "in_mid_collective" else []
    problems += run.wait_for_verdict()
    report, dump = run.report(), run.dump(KEPT)
    problems += [f"in its dump, {problem}" for problem in differences(program, status_of(dump))]
    problems += check_history(run)
    try:
        run.finish()
        problems += check_afterwards(run, dump.job.taken_ns)
    except (AssertionError, nbflight.FlightError) as error:
        problems.append(f"afterwards: {error}")
    if problems:
        pytest.fail("\n".join([*problems, report]), pytrace=False)


def check_history(run):
    """A busy machine may bring a passing suspicion, but never a wrong proof."""
    findings = [finding for verdict in run.history for finding in verdict]
    wrong = [each for each in findings if each[2] and each[0] not in (run.program.kind, "straggler")]
    return [f"for a while, {finding} was called proven" for finding in wrong]


def check_afterwards(run, verdict_ns):
    """The finding is withdrawn, and replay still shows it at its moment."""
    program = run.program
    if program.ends != "never":
        wait_for(lambda: run.monitor.status()["diagnosis"]["status"] == "healthy", "the finding to clear", 20)
    if not program.is_fault:
        return []
    later = run.dump()
    if program.name == "wrong_shape" and run.stage.backend == "gloo":
        refused = later.operations[later.operations["flags"] & OpFlag.REFUSED > 0]
        assert (refused["issued_ns"] > run.began_ns).any(), "no rank raised instead of letting Gloo kill it"
    # The past does not hold where a running rank stood, nor the locals of one that raised.
    past = status_of(rewind(later, verdict_ns))
    return [
        f"in replay, {each}:\n{past['verdict']}"
        for each in differences(replace(program, line="", says=()), past)
    ]


def check_snapshots(run):
    """Dump again and again while the cell runs. Only a wait as long as the stall time may be suspected."""
    problems, caught = [], 0
    while not run.done and not problems and caught < 20:
        recording = run.dump()
        issued = recording.operations["issued_ns"][recording.operations["state"] <= OpState.STARTED]
        issued = issued[issued > run.began_ns]
        caught += len(issued) > 0
        if len(issued) and recording.job.taken_ns - issued.min() < STALL_S * 1e9:
            problems += differences(run.program, status_of(recording))
    return problems if caught else ["no dump had an open operation"]


@pytest.mark.full
def test_a_rank_that_never_reaches_init_process_group(backend, tmp_path):
    options = ["--out", tmp_path / "out", "--stall-after", "1", "--on-hang", "abort", "--abort-after", "3"]
    launch = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", SCRIPT.path, backend]
    command = [sys.executable, "-m", "nbflight", "run", *options, *launch]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=150, check=False)
    output = ended.stdout + ended.stderr
    assert ended.returncode, output
    assert "init_process_group" in output, output
    status = status_of(nbflight.load(tmp_path / "out"))
    assert not differences(SCRIPT, status), f"{status}\n{output}"
