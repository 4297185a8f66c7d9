"""What can be shown of CuPy and of several GPUs where there is no GPU."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.hangs import wait_for_finding
from tests.support.scripts import REPOSITORY, Scripts


def test_one_process_can_be_several_ranks_and_is_aborted_once(tmp_path):
    """As it is when CuPy drives several GPUs."""
    code = """
        import time, nbflight
        from nbflight.rank import autostart, session
        from nbflight.recording.model import Group

        ranks = []
        for rank in range(3):
            ranks.append(autostart._open_session("one process", rank, 3))
            ranks[-1].libraries = [session.Library()]
        try:
            for each in ranks[:2]:
                each.recorder.issue(each.count(Group("world", "", (0, 1, 2), "cupy")), ("barrier",))
            time.sleep(600)
        except nbflight.Aborted:
            time.sleep(0.5)  # A second signal would raise here.
            print("went on in epochs", [each.epoch for each in ranks])
    """
    with Scripts(tmp_path, code, NBFLIGHT_STALL_AFTER="0.5") as job:
        assert wait_for_finding(job.monitor(), "missing")["culprits"] == [2]
        assert job.monitor().abort()["stuck"] == []
        assert job.wait() == [0]
        assert "went on in epochs [1, 1, 1]" in job.output()


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_cupy_extra_installs_and_loads_without_torch(tmp_path):
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", f"{REPOSITORY}[cupy-cuda12x]"], check=True)
    imports = "import sys, cupy, cupy.cuda.nccl, cupyx.distributed"
    command = [python, "-m", "IPython", "-c", f"%load_ext nbflight\n{imports}\nprint('torch' in sys.modules)"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.split()[-1] == "False"
    assert "nbflight:" not in done.stderr


def test_a_barrier_before_set_device_does_not_tie_a_rank_to_gpu_0(monkeypatch):
    """The driver is a stand-in, with four GPUs."""
    from nbflight.rank.pytorch.tap.recorders import cuda
    from nbflight.rank.session import Session

    monkeypatch.setattr(cuda.driver, "gpu", lambda index: SimpleNamespace(index=index, uuid=""))
    monkeypatch.setattr(cuda.torch.cuda, "device_count", lambda: 4)
    session = Session.__new__(Session)
    vars(session).update(rank=6, gpu=None, _gpu_is_guess=False, describe=lambda **_: None)
    unbound = SimpleNamespace(group=SimpleNamespace(bound_device_id=None))
    recorder = SimpleNamespace(session=session, batch=None, group=unbound)

    gpus = []
    for op, device in [("barrier", 0), ("all_reduce", 3), ("barrier", 0), ("all_reduce", 1)]:
        cuda.CudaRecorder._use_gpu(recorder, op, device)
        gpus.append(session.gpu.index)
    assert gpus == [2, 3, 3, 3]
