"""The rescue must fit in what the cgroup allows, and share that with the host's other ranks."""

from types import SimpleNamespace

import psutil
import pytest

from nbflight.rank.abort.host_memory import free_bytes
from nbflight.rank.abort.rescue import ranks_on_host

SLURM = {
    "proc/self/cgroup": "0::/job_7/step_0/task_1\n",
    "sys/fs/cgroup/job_7/memory.max": "9000\n",
    "sys/fs/cgroup/job_7/memory.current": "8000\n",
    "sys/fs/cgroup/job_7/memory.stat": "anon 7000\ninactive_file 500\n",
    "sys/fs/cgroup/job_7/step_0/task_1/memory.max": "max\n",
    "sys/fs/cgroup/job_7/step_0/task_1/memory.current": "2000\n",
}
CONTAINER_ON_VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 500\n",
}


@pytest.mark.parametrize("files", [SLURM, CONTAINER_ON_VERSION_1], ids=["slurm", "container"])
def test_the_tightest_cgroup_counts(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == 1500


def test_without_a_cgroup_the_host_counts(tmp_path):
    assert 0 < free_bytes(tmp_path) <= psutil.virtual_memory().total
    assert 0 < free_bytes() <= psutil.virtual_memory().total


def test_ranks_on_a_host_are_counted_without_a_launchers_help(tmp_path, monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    for name in ("rank-8-100.ring", "rank-9-101.ring", "rank-9-102.ring", "rank-9-102.gil"):
        (tmp_path / name).touch()
    assert ranks_on_host(SimpleNamespace(folder=SimpleNamespace(path=tmp_path))) == 2
