"""Two `nbflight run` commands as two hosts that have different keys."""

from pathlib import Path

import pytest

import nbflight
from tests.launch.support import JOB, RUN, free_port, verdict


def start_hosts(launch, root, *arguments):
    rendezvous = "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    for host in range(2):
        Path(f"home{host}").mkdir()
        options = "--node-rank", host, "--out", f"out{host}"
        variables = {"NBFLIGHT_DIR": root / str(host), "HOME": Path(f"home{host}").absolute()}
        yield launch(*RUN, *rendezvous, *options, *arguments, **variables)


@pytest.mark.full
def test_a_hang_is_diagnosed_and_ended_by_rank_0s_own_wait(launch, root):
    options = "--stall-after", 1, "--on-hang", "abort", "--abort-after", 8
    near, far = start_hosts(launch, root, *options, JOB, "skip")
    assert near.wait() != 0
    assert "Rank 1 has not called all_reduce" in near.output
    assert "does not have the key" in far.output
    assert verdict("out0") == [("missing", [1])]
    assert [bool(rank.stack[0].source) for rank in nbflight.load("out0").ranks] == [True, False]
    Path("go").touch()
    assert far.wait() != 0
