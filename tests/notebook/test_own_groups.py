"""The notebook kernel as a rank itself, ranks forked from it, and jobs that it attaches to."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec

import pytest

import nbflight
from nbflight.rank.environment import rank_environment
from tests.support.jupyter import suspended_monitor
from tests.support.kernel import REPOSITORY, Notebook
from tests.support.waiting import wait_for

JOIN = """
import torch, torch.distributed as dist
device = torch.device("cuda:0" if {backend!r} == "nccl" else "cpu")
dist.init_process_group(
    {backend!r}, init_method="file://{folder}/store", rank={rank}, world_size=2,
    device_id=device if device.type == "cuda" else None,
)
def total():
    x = torch.ones(1, device=device)
    dist.all_reduce(x)
    return x.item()
"""
PEER = """
import os, time, nbflight
nbflight.record()
{join}
total()
for turn in range(2):
    try:
        while True:
            time.sleep(0.02)
    except nbflight.Aborted:
        total()
time.sleep(600)
"""
STEADY_PEER = """
import nbflight
nbflight.record()
{join}
while True:
    try:
        total()
    except nbflight.Aborted:
        pass
"""
ACCELERATE = """
from accelerate import Accelerator, notebook_launcher

def train():
    import time, torch
    accelerator = Accelerator(cpu=True)
    loss = accelerator.reduce(torch.ones(1))
    if accelerator.is_main_process:
        accelerator.reduce(loss)
    time.sleep(600)

notebook_launcher(train, num_processes=2)
"""
LIGHTNING = """
import time, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        while self.global_rank == 1 and index == 1:
            time.sleep(0.02)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_notebook", max_epochs=1, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
"""


@contextmanager
def peer(folder, backend, code=PEER):
    script = folder / "peer.py"
    script.write_text(code.format(join=JOIN.format(backend=backend, folder=folder, rank=1)))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)]))
    variables = {"PYTHONPATH": path, "NBFLIGHT_STALL_AFTER": "1"}
    environment = os.environ | rank_environment(backend, 1, shared=True) | variables
    with subprocess.Popen([sys.executable, script], cwd=folder, env=environment) as process:
        try:
            yield
        finally:
            process.kill()


def has_widget(cell):
    return any(
        "application/vnd.jupyter.widget-view+json" in output.get("data", {}) for output in cell.outputs
    )


def test_the_kernel_itself_hangs_and_is_dumped_attached_to_and_freed(tmp_path, backend):
    variables = rank_environment(backend, 0, shared=True)
    with Notebook(tmp_path, NBFLIGHT_STALL_AFTER="1", **variables) as notebook:
        joining = notebook.begin(
            JOIN.format(backend=backend, folder=tmp_path, rank=0) + "assert total() == 2"
        )
        monitor = notebook.monitor()
        with peer(tmp_path, backend):
            assert joining.wait().reply["status"] == "ok", joining.error
            assert has_widget(joining)

            cell = notebook.begin("kept = 7\ntotal()").wait_for_text("Rank 1 has not called all_reduce")
            assert f"cell {joining.number}, line 9" in cell.text
            assert nbflight.load(monitor.dump()).diagnose().findings[0].culprits == [1]
            with Notebook(tmp_path) as other:
                assert has_widget(other.run(f"%flight attach {monitor.folder.id[:5]}"))
                assert "Rank 1 has not called all_reduce" in other.run("%flight why").text
                assert "Aborted." in other.run("%flight abort").text
                assert "goes on running" in other.run("%flight stop").text
            assert cell.wait().error_name == "Aborted"
            assert notebook.value("(kept, total())") == (7, 2)

            cell = notebook.begin("total()").wait_for_text("interrupt the kernel")
            notebook.interrupt()
            assert cell.wait().error_name in ("Aborted", "KeyboardInterrupt")
            assert "interrupted" in monitor.status()["abort"]["reason"]
            assert notebook.value("total()") == 2
            assert monitor.folder.id in notebook.run("%flight status").text


@pytest.mark.full
def test_a_mismatch_fails_the_kernels_cell_and_a_suspended_monitor_delays_none(tmp_path, backend):
    with Notebook(tmp_path, **rank_environment(backend, 0, shared=True)) as notebook:
        joining = notebook.begin(JOIN.format(backend=backend, folder=tmp_path, rank=0) + "total()")
        job = notebook.monitor().folder
        with peer(tmp_path, backend, STEADY_PEER):
            assert joining.wait().reply["status"] == "ok", joining.error

            cell = notebook.fail("kept = 7\nx = torch.ones(1).int().to(device)\ndist.all_reduce(x); x.item()")
            assert cell.error_name == "Aborted"
            assert "results cannot be trusted" in cell.error
            assert "[mismatch] Rank 0 called all_reduce #2 with int32" in cell.text
            assert notebook.value("(kept, total())") == (7, 2)

            with suspended_monitor(job):
                began = time.monotonic()
                notebook.run("import os, time\ntime.sleep(0.5)\nos.waitpid(os.fork() or os._exit(0), 0)")
                assert [notebook.value("total()") for _ in range(3)] == [2, 2, 2]
                assert time.monotonic() - began < 15


@pytest.mark.parametrize(
    ("package", "code", "line"),
    [("accelerate", ACCELERATE, 9), ("lightning", LIGHTNING, 10)],
    ids=["accelerate", "lightning"],
)
@pytest.mark.full
def test_a_hang_in_forked_ranks_is_diagnosed_while_their_cell_runs(tmp_path, package, code, line):
    if find_spec(package) is None:
        pytest.skip(f"needs {package}")
    with Notebook(tmp_path, NBFLIGHT_STALL_AFTER="1", CUDA_VISIBLE_DEVICES="") as notebook:
        cell = notebook.begin(code).wait_for_text("Rank 1 has not called all_reduce")
        where = f"cell {cell.number}, line {line}"
        wait_for(lambda: where in notebook.monitor().status()["verdict"], where)
        (finding,) = notebook.monitor().status()["diagnosis"]["findings"]
        assert (finding["kind"], finding["culprits"], finding["waiting"]) == ("missing", [1], [0])
        assert has_widget(cell)
        notebook.monitor().abort()
        assert cell.wait().reply["status"] == "error"
