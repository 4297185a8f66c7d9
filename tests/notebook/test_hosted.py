"""Notebooks as Colab and other services set them up, and code that was written for a script."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.conftest import HAS_GPU
from tests.support.kernel import Notebook
from tests.support.scripts import REPOSITORY

CONFIGURATION = """
c.IPKernelApp.kernel_class = "ipykernel.ipkernel.IPythonKernel"
c.InteractiveShellApp.exec_lines = ["only_for_the_notebook = 1"]
"""
OLD_GPU = """
from nbflight.notebook.kernels import devices
devices._torch_has_cuda, devices._count_gpus = lambda: True, lambda: 1
"""
SCRIPT = """%%ranks
dist.init_process_group({!r})
total = torch.ones(1, device=device)
dist.all_reduce(total)
print("total", total.item())
dist.destroy_process_group()
"""
LIGHTNING = """%%ranks
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return self.layer(batch).square().sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
options = dict(accelerator="cpu", devices=2, strategy="ddp")
trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, **options)
model = Model()
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 4)))
fabric = lightning.Fabric(**options)
fabric.launch()
results = trainer.global_step, model.layer.weight.sum().item(), fabric.all_reduce(rank + 1.0, reduce_op="sum")
"""


def test_ranks_start_whatever_ipythons_configuration_says_and_whatever_the_gpu_is(tmp_path):
    profile = tmp_path / ".ipython" / "profile_default"
    (profile / "startup").mkdir(parents=True)
    (profile / "ipython_config.py").write_text(CONFIGURATION)
    (profile / "startup" / "00.py").write_text("only_for_the_notebook = 2")
    with Notebook(tmp_path, CUDA_VISIBLE_DEVICES="") as notebook:
        assert notebook.value("only_for_the_notebook") in (1, 2)
        notebook.run(OLD_GPU)  # The driver shows one, on which this torch cannot run.
        assert "on Gloo, since torch" in notebook.run("%flight start -n 2").text
        assert notebook.rank_values("'only_for_the_notebook' in globals()") == [False, False]
        assert len(notebook.jobs()) == 1


@pytest.mark.full
def test_nccl_is_not_given_up_if_it_was_asked_for(tmp_path):
    with Notebook(tmp_path, CUDA_VISIBLE_DEVICES="") as notebook:
        notebook.run(OLD_GPU)
        assert "nbflight doctor" in notebook.fail("%flight start -n 1 --backend nccl").error


def test_a_script_runs_with_its_own_init_and_destroy(tmp_path, backend):
    with Notebook(tmp_path, NCCL_NET="IB") as notebook:
        notebook.run(f"%flight start -n 2 --backend {backend}")
        assert "already joined by" in notebook.fail("%%ranks\ndist.init_process_group('mpi')").error
        for _ in range(3):
            assert "total 2.0" in notebook.run(SCRIPT.format(backend)).text
        assert notebook.monitor().status(fresh=True)["diagnosis"]["status"] == "healthy"


@pytest.mark.full
@pytest.mark.skipif(HAS_GPU or not find_spec("lightning"), reason="needs lightning, on the CPU")
def test_lightning_runs_with_a_scripts_strategy(tmp_path):
    with Notebook(tmp_path) as notebook:
        notebook.run("%flight start -n 2")
        for _ in range(2):
            notebook.run(LIGHTNING)
            first, second = notebook.rank_values("(*results[:2], float(results[2]))")
            assert first == second
            assert (first[0], first[2]) == (8, 3.0)


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_it_all_works_with_the_versions_that_colab_pins(tmp_path):
    pinned = ["ipykernel==6.17.1", "ipython==7.34.0", "jupyter_client==7.4.9", "ipywidgets==7.7.1"]
    needed = ["nest-asyncio", "backcall", "pickleshare", "entrypoints", "ipython-genutils", "decorator"]
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path]
    subprocess.run([*install, *pinned, *needed], check=True)
    with Notebook(tmp_path, PYTHONPATH=str(tmp_path)) as notebook:
        assert notebook.value("__import__('ipykernel').version_info[:2]") == (6, 17)
    tests = [sys.executable, "-m", "pytest", "-q", "-k", "not tour", Path(__file__).parent]
    subprocess.run(
        tests, cwd=REPOSITORY, env=os.environ | {"NBFLIGHT_TEST_KERNEL_PACKAGES": str(tmp_path)}, check=True
    )
