"""CuPy's arrays are kept from the work that is queued behind a hang."""

from importlib.util import find_spec

import pytest

from tests.conftest import needs_gpu
from tests.launch.support import free_port
from tests.rank.cupy.test_cupy import START
from tests.support.hangs import hang_and_abort, wait_for_finding
from tests.support.scripts import Scripts

pytestmark = [pytest.mark.nccl, needs_gpu, pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")]

TRAINING = """
comm = cupyx.distributed.init_process_group(size, rank, port=PORT)
state = {"weights": [cupy.arange(6.0).reshape(2, 3).T], "large": cupy.zeros(1 << 24)}
total = cupy.zeros((3, 2))
def step():
    global doubled
    comm.all_reduce(cupy.ones((3, 2)), total)
    state["weights"][0] -= total + 1
    state["large"] += 1
    doubled = state["weights"][0] * 2
def values():
    return state["weights"][0].tolist(), state["large"][0].item()
for _ in range(10): step()
before = values()
if IS_CRAMPED:
    from nbflight.rank.abort import host_memory
    host_memory.free_bytes = lambda: 1 << 24
try:
    if rank: time.sleep(600)
    step(); step()
    BLOCKER
except nbflight.Aborted:
    print("kept:", [now == then for now, then in zip(values(), before)])
step()
assert total[0, 0] == 2 and "torch" not in sys.modules
comm.stop()
"""
HANG = "if rank: dist.all_reduce(x); total += 7; late = total + 1"


@pytest.mark.parametrize(
    ("blocker", "is_cramped"),
    [("time.sleep(600)", False), ("total.get()", False), ("time.sleep(600)", True)],
    ids=["asleep", "blocked_in_the_driver", "no_room"],
)
def test_a_scripts_arrays_are_kept_and_the_rest_is_named(tmp_path, blocker, is_cramped):
    code = f"{START}PORT, IS_CRAMPED = {free_port()}, {is_cramped}{TRAINING.replace('BLOCKER', blocker)}"
    with Scripts(tmp_path, code, 2, NBFLIGHT_STALL_AFTER="2") as job:
        monitor = job.monitor()
        wait_for_finding(monitor, "missing", op="all_reduce", seq=11)
        assert monitor.abort()["stuck"] == []
        assert job.wait() == [0, 0]
        output = job.output(0)
        assert f"kept: [True, {not is_cramped}]" in output
        assert "Do not trust `total` on rank 0: an aborted operation" in output
        assert "Do not trust `doubled` on rank 0: the values may come" in output
        assert ("no room or time to rescue `state['large']`" in output) == is_cramped
        assert "weights" not in output
        assert "trust" not in job.output(1)


@pytest.fixture
def with_arrays(notebook):
    notebook.start_ranks(2, "nccl", "--stall-after 1")
    notebook.run(
        """
        %%ranks
        import cupy
        x, total = torch.ones(4, device=device), cupy.zeros(4, "f")
        shared = cupy.from_dlpack(x)
        total += 0; (total + 1).get()
        """
    )
    return notebook


def assert_kept_or_named(notebook, report):
    assert notebook.rank_values("total.sum().item()") == [0, 0]
    assert "`late` on rank 1: the values may come" in report
    assert "Do not trust `x`, `shared` on rank 1" in report
    assert "`total`" not in report


def test_arrays_are_kept_in_a_job_whose_groups_are_pytorchs(with_arrays):
    error = hang_and_abort(with_arrays, f"%%ranks\n{HANG}")
    assert_kept_or_named(with_arrays, error)


def test_a_second_abort_of_one_cell_keeps_the_names_from_the_first(with_arrays):
    cell = with_arrays.begin(
        f"""
        %%ranks
        import contextlib, time, nbflight
        from nbflight.rank.session import active
        {HANG}
        while rank == 0 and active[0].epoch < 2:
            with contextlib.suppress(nbflight.Aborted):
                time.sleep(600)
        time.sleep(600)
        """
    )
    monitor = with_arrays.monitor()
    wait_for_finding(monitor, "missing")
    assert [each["rank"] for each in monitor.abort()["stuck"]] == [0]
    assert monitor.abort()["stuck"] == []
    assert cell.wait(60).error_name == "Aborted"
    assert_kept_or_named(with_arrays, cell.error)
