"""Loading, starting, misuse and what is left behind."""

import os
import signal

import psutil
import pytest

from nbflight.notebook.kernels import devices
from nbflight.text.rank_lists import parse_numbers
from tests.support.kernel import Notebook
from tests.support.waiting import wait_for


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def processes_of(notebook):
    """The ranks and the monitor, all of which have the job's folder on their command line."""
    folder = str(notebook.jobs()[-1].path)
    found = [
        each for each in psutil.process_iter(["cmdline"]) if folder in " ".join(each.info["cmdline"] or ())
    ]
    assert {process.pid for process in found} > set(notebook.rank_pids())
    return found


def assert_one_line(cell, words):
    assert words in cell.error
    assert "\n" not in cell.error


def test_loading_twice_and_unloading_are_clean(tmp_path):
    state = "[len(sys.meta_path), *map(len, get_ipython().events.callbacks.values())]"
    with Notebook(tmp_path, load=False) as notebook:
        notebook.run("import sys, threading")
        before = notebook.value(state)
        notebook.run("%load_ext nbflight")
        loaded = notebook.value(state)
        assert (
            notebook.value("[name for name in ('torch', 'numpy', 'anywidget') if name in sys.modules]") == []
        )
        notebook.run("import nbflight\nnbflight.load_ipython_extension(get_ipython())\n%reload_ext nbflight")
        assert notebook.value(state) == loaded
        notebook.run("%unload_ext nbflight")
        assert notebook.value(state) == before
        assert (
            notebook.value("[each.name for each in threading.enumerate() if 'nbflight' in each.name]") == []
        )
        assert "not found" in notebook.fail("%flight").text


def test_misuse_without_ranks_gets_one_line_and_every_command_has_help(notebook):
    for code, words in {
        "%%ranks\n1": "%flight start",
        "%flight": "no job is running",
        "%flight pull x": "no ranks yet",
        "%flight attach ffff": "no job 'ffff'",
        "%flight strat": "invalid choice",
        "%flight start -n 0": "expected 1 to 64 ranks",
        "%flight start --stall-after -1": "--stall-after",
        "%flight start --backend gloo --gpus 0": "--gpus needs NCCL",
        "%env CUDA_VISIBLE_DEVICES=\n%flight start --backend nccl": "NCCL cannot be used",
        "%flight replay nowhere": "nowhere",
        "%flight dump Ann's": "double quotes",
        "import sys\nsys.modules['torch'] = None\n%flight start": "need PyTorch",
    }.items():
        assert_one_line(notebook.fail(code), words)
    listing = notebook.run("%flight --help").text
    for command in "start stop status why dump abort restart repair push pull attach replay".split():  # noqa: SIM905
        assert command in listing
        assert f"usage: %flight {command}" in notebook.run(f"%flight {command} --help").text


def test_reloading_the_extension_keeps_the_ranks(ranks):
    ranks.run("%%ranks\nkept = rank")
    ranks.run("%reload_ext nbflight")
    assert ranks.rank_values("kept") == [0, 1, 2]


def test_misuse_with_ranks_gets_one_line(ranks):
    for code, words in {
        "%flight start": "already started",
        "%%ranks 3\n1": "there is no rank 3: the ranks are 0 to 2",
        "%%ranks 2-1\n1": "not a list of ranks",
        "%%ranks first\n1": "not a list of ranks",
        "%flight restart 7": "there is no rank 7",
        "%flight repair --from 0,1": "takes one rank",
    }.items():
        assert_one_line(ranks.fail(code), words)


@pytest.mark.parametrize("text", ["0,2-3", "0, 2 - 3", "[0, 2, 3]", "0 2 3 2,"])
def test_lists_of_ranks_as_people_write_them(text):
    assert parse_numbers(text, 4) == [0, 2, 3]


@pytest.mark.parametrize(
    ("count", "wanted", "gpus", "notice"),
    [(None, None, [0, 1, 2, 3], False), (2, None, [0, 1], False), (3, "3,1", [3, 1, 3], True)],
)
def test_ranks_take_a_gpu_each_or_share_with_a_notice(monkeypatch, count, wanted, gpus, notice):
    monkeypatch.setattr(devices, "_torch_has_cuda", lambda: True)
    monkeypatch.setattr(devices, "_count_gpus", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    placement = devices.place(count, "auto", wanted)
    visible = placement.environment().get("CUDA_VISIBLE_DEVICES", "4,5,6,7").split(",")
    assert [int(visible[placement.gpu(rank)]) - 4 for rank in range(placement.count)] == gpus
    assert placement.gpu(0) == 0  # It is also LOCAL_RANK.
    assert ("share" in placement.describe()) == notice


def test_the_rank_kernels_open_no_port(ranks):
    ranks.run(
        "%%ranks\nimport zmq, gc\nsockets = [each for each in gc.get_objects() if type(each) is zmq.Socket]"
    )
    schemes = ranks.rank_values("sorted({each.last_endpoint[:3] for each in sockets if not each.closed})")
    assert b"ipc" in schemes[0]
    assert b"tcp" not in schemes[0]


def test_start_names_the_rank_that_fails_and_leaves_nothing(tmp_path, backend):
    # Rank 1 is the one whose connection file is k1.json.
    sabotage = "import sys\nif any('k1.json' in word for word in sys.orig_argv): sys.modules['torch'] = None"
    (tmp_path / "sitecustomize.py").write_text(sabotage)
    with Notebook(tmp_path, PYTHONPATH=str(tmp_path)) as notebook:
        assert_one_line(
            notebook.fail(f"%flight start -n 2 --backend {backend}"), "Rank 1: ModuleNotFoundError"
        )
        assert notebook.jobs() == []
        assert psutil.Process(notebook.pid).children() == []


@pytest.mark.full
def test_a_timeout_ends_the_cell_by_the_policy_and_stop_leaves_nothing(tmp_path, backend):
    with Notebook(tmp_path, NBFLIGHT_ON_TIMEOUT="abort") as notebook:
        timeout = 8 if backend == "gloo" else 25  # Longer than making the group takes.
        notebook.start_ranks(2, backend, f"--timeout {timeout}")
        assert notebook.value("'torch' in __import__('sys').modules") is False
        cell = notebook.fail("%%ranks\nif rank: dist.barrier()")
        assert cell.error_name == "Aborted"
        assert "timeout" in cell.error.lower() or "timed out" in cell.error.lower()
        notebook.run("%%ranks\ndist.barrier()\nlog = open(f'log{rank}', 'w')\nlog.write('unflushed')")

        processes, folder = processes_of(notebook), notebook.jobs()[-1].path
        notebook.run("%flight stop")
        wait_for(lambda: all(map(gone, processes)) and not folder.exists(), "all to be gone")
        assert (tmp_path / "log1").read_text() == "unflushed"


@pytest.mark.full
def test_ranks_that_the_policy_ended_can_be_started_anew_and_end_with_the_kernel(tmp_path, backend):
    with Notebook(tmp_path, NBFLIGHT_ON_TIMEOUT="end", NBFLIGHT_HEARTBEAT_TIMEOUT="5") as notebook:
        notebook.start_ranks(1, backend)
        cell = notebook.fail("%%ranks\nimport ctypes\nctypes.PyDLL(None).sleep(600)")
        assert "The ranks have been ended" in cell.error
        assert_one_line(notebook.fail("%%ranks\n1"), "the ranks have ended")
        notebook.start_ranks(1, backend)
        processes, folder = processes_of(notebook), notebook.jobs()[-1].path
        notebook.manager.restart_kernel()
        wait_for(lambda: all(map(gone, processes)) and not folder.exists(), "a restart to leave nothing")


def test_killing_the_kernel_ends_stuck_and_suspended_ranks_and_the_monitor(notebook, backend):
    notebook.start_ranks(2, backend)
    processes = processes_of(notebook)
    stick = "os.kill(os.getpid(), signal.SIGSTOP) if rank else ctypes.PyDLL(None).sleep(600)"
    notebook.begin(f"%%ranks\nimport ctypes, os, signal\n{stick}")
    wait_for(lambda: [rank["state"] for rank in notebook.monitor().status()["ranks"]] == ["gil", "stopped"])
    os.kill(notebook.pid, signal.SIGKILL)
    wait_for(lambda: all(map(gone, processes)), "the ranks and the monitor to end")
