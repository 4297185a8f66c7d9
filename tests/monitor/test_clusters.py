"""Containers, network file systems and large pages, with real namespaces where those can show it."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nbflight.job import cgroups, registry
from nbflight.job.folder import MONITOR_LOCK
from nbflight.monitor import black_box
from tests.launch.support import job_in
from tests.monitor.support import PUPPET
from tests.support.waiting import wait_for

CONTAINER = "unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"
# As NFS does without a lock manager, and Lustre unless it is mounted with `flock`.
NO_FILE_LOCKS = """
import errno, fcntl, os, stat
real = fcntl.flock
def flock(descriptor, mode):
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
    real(descriptor, mode)
fcntl.flock = flock
"""
# With pages of 64 KiB, a pipe holds 1 MiB.
LARGE_PIPES = """
import fcntl, os
make, real, held = os.mkfifo, fcntl.fcntl, []
def mkfifo(path, mode):
    make(path, mode)
    held.append(os.open(path, os.O_RDWR | os.O_NONBLOCK))
    real(held[-1], fcntl.F_SETPIPE_SZ, 1 << 20)
os.mkfifo = mkfifo
"""


def needs_namespaces():
    if subprocess.run([*CONTAINER, "true"], check=False).returncode:
        pytest.skip("cannot make namespaces here")


def customised(code):
    Path("sitecustomize.py").write_text(code)
    path = os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "NBFLIGHT_STALL_AFTER": "0.5"}


def test_containers_that_share_the_folder_leave_each_others_jobs_alone(puppets, root):
    needs_namespaces()
    command = [*CONTAINER, sys.executable, PUPPET, "key", "0", "1", "600"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as container:
        assert container.stdout.readline() == b"ready\n"
        theirs = job_in(root).folder
        assert (registry.list_jobs(), black_box.clean(root, Path.cwd(), keep=0)) == ([], [])
        puppets("key", [0], 1)
        (ours,) = registry.list_jobs()
        assert (ours.id != theirs.id, ours.running) == (True, True)
        container.kill()

    def is_listed():
        os.utime(theirs.path / MONITOR_LOCK, (0, time.time() - 3600))
        return theirs.id in [job.id for job in registry.list_jobs()]

    wait_for(is_listed, "the dead container's job")
    assert not theirs.running
    assert "Its recording is saved" in black_box.clean(root, Path.cwd(), keep=0)[0]


@pytest.mark.parametrize(("size", "base"), [("64m", "/tmp"), ("1g", "/dev/shm")])
def test_a_small_dev_shm_is_left_to_the_job(size, base):
    needs_namespaces()
    mounted = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"',
        "sh",
    ]
    code = "from nbflight.job import registry; print(registry._base())"
    assert subprocess.check_output([*mounted, sys.executable, "-c", code], text=True).strip() == base


def test_a_crash_is_saved_and_removed_at_once_where_room_is_short(root):
    needs_namespaces()
    code = f"""
import pathlib, sys
from tests.monitor.support import Puppet
from tests.launch.support import job_in
from tests.support.waiting import wait_for
rank = Puppet("key", 0, 1)
rank.ready()
job = job_in({str(root)!r})
job.wait_for_states("running")
rank.kill()
wait_for(lambda: not job.folder.path.exists(), "the folder to go")
"""
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none "$0" && exec "$@"', root]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([*mounted, sys.executable, "-c", code], env=environment, check=True)
    assert len(list(Path("nbflight-dumps").glob("*-crash.nbflight"))) == 1


def test_a_job_is_watched_where_files_cannot_be_locked(puppets, root):
    ranks = puppets("key", [0, 1], 2, environment=customised(NO_FILE_LOCKS))
    ranks[0].start("hang()")
    wait_for(lambda: list(Path("nbflight-dumps").glob("*-fault.nbflight")), "the monitor's dump")


def test_the_gil_checkers_gate_is_shut_however_large_the_pipe(puppets):
    (rank,) = puppets("key", [0], 1, environment=customised(LARGE_PIPES))
    rank.do("import select, sitecustomize")
    assert rank.ask("select.select([], sitecustomize.held, [], 0)[1]") == []


def test_cpus_are_those_of_the_cpuset(tmp_path):
    code = "from nbflight.job.cgroups import usable_cpus; print(usable_cpus())"
    one = str(min(os.sched_getaffinity(0)))
    assert subprocess.check_output(["taskset", "-c", one, sys.executable, "-c", code]) == b"1\n"


@pytest.mark.parametrize(
    ("membership", "files", "most"),
    [
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cpus_are_no_more_than_the_quota(tmp_path, monkeypatch, membership, files, most):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    paths = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in paths.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroups.usable_cpus(tmp_path) == most
