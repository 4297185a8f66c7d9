"""Job folders, the end of a job however it comes, and the commands that reach one."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nbflight
from nbflight.cli import main
from nbflight.errors import FlightError
from nbflight.job import kinds, registry
from nbflight.job.client import Client
from nbflight.job.folder import JobFolder
from nbflight.job.settings import Settings
from tests.monitor.support import PUPPET, Job, monitors, restart_monitor
from tests.support.waiting import wait_for

OWNER = """
import sys
from nbflight.job import kinds, registry
from nbflight.job.settings import Settings
print(registry.create_job("[bold]\\x1b[31m", kinds.NOTEBOOK, Settings(stall_after=0.2), 2).path, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def owned_job(puppets):
    with subprocess.Popen(
        [sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        folder = JobFolder(owner.stdout.readline().decode().strip())
        job = Job(folder, puppets(folder.path, range(2), 2))
        job.ranks[1].do("all_reduce(times=3)")
        job.ranks[0].start("all_reduce(times=3); hang()")
        job.finding("missing")
        yield job, owner


def test_joining_is_race_free_and_an_orderly_end_leaves_nothing(puppets, root):
    ranks = puppets("key", range(3), 3)
    (other,) = puppets("another key", [0], 1)
    assert len({rank.ask("folder.id") for rank in ranks}) == 1
    assert len(registry.list_jobs()) == 2

    for rank in ranks:
        rank.process.stdin.close()
    other.do("session.close()")  # Its process lives on, as a kernel does.

    wait_for(lambda: not monitors(root) and not list(root.iterdir()), "the jobs to go")
    assert list(Path().iterdir()) == []


def test_a_killed_monitor_comes_back_with_the_story(start_job):
    job = start_job()
    job.client.mark("note", "kept", 3)
    job.ranks[0].start("hang()")
    (dump,) = wait_for(lambda: job.dumps("fault"), "the dump")

    restart_monitor(job)

    assert job.finding("missing")["culprits"] == [1]
    assert ("note", "kept", 3) in [mark[1:4] for mark in nbflight.load(job.client.dump()).marks]
    assert job.dumps("fault") == [dump]
    assert len(monitors(job.folder)) == 1


def test_a_killed_owner_takes_ranks_and_monitor_along_and_leaves_the_recording(owned_job, capsys):
    job, owner = owned_job
    os.kill(job.ranks[1].pid, signal.SIGSTOP)
    owner.kill()

    assert [rank.process.wait() < 0 for rank in job.ranks] == [True, True]
    wait_for(lambda: not monitors(job.folder), "the monitor to end")
    assert nbflight.load(f"nbflight-dumps/{job.folder.id}-crash.nbflight").diagnose().status == "fault"
    assert main(["dump", job.folder.id[:4]]) == 0
    assert nbflight.load(capsys.readouterr().out.strip()).diagnose().findings[0].culprits == [1]
    with pytest.raises(FlightError, match="has ended"):
        job.client.status()


def test_after_sigkill_of_everything_the_rings_tell_and_can_be_cleaned(owned_job, capsys, root):
    job, owner = owned_job
    pids = [owner.pid, *(rank.pid for rank in job.ranks)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in [*pids, *(monitor.pid for monitor in monitors(job.folder))]:
            os.kill(pid, number)
    wait_for(lambda: not job.folder.running, "the job to count as crashed")

    assert main(["jobs"]) == main(["status"]) == main(["dump", "-o", "left.nbflight"]) == 0
    printed = capsys.readouterr().out
    assert "crashed" in printed
    assert "[bold]\\x1b[31m" in printed
    for recording in (nbflight.load("left.nbflight"), nbflight.load(job.folder.path)):
        assert recording.operations["seq"].tolist() == [1, 2, 3, 4, 1, 2, 3]
        assert recording.diagnose().findings[0].culprits == [1]
    assert main(["jobs", "--clean"]) == 0
    assert list(root.iterdir()) == []
    assert len(nbflight.load(f"nbflight-dumps/{job.folder.id}-crash.nbflight").operations) == 7


def test_after_sigkill_of_all_of_a_scripts_ranks_their_last_operations_are_kept(puppets, root):
    ranks = puppets("key", range(2), 2)
    for rank in ranks:
        rank.start("all_reduce(times=500); issue(); __import__('os').kill(__import__('os').getpid(), 9)")
    assert [rank.process.wait() for rank in ranks] == [-signal.SIGKILL] * 2
    wait_for(lambda: not monitors(root), "the monitor to end")

    assert main(["dump", "-o", "left.nbflight"]) == 0
    recording = nbflight.load("left.nbflight")
    assert recording.operations["seq"].tolist() == [*range(1, 502)] * 2
    assert recording.diagnose().findings[0].kind == "dead"


def test_status_dump_and_abort_commands(start_job, capsys):
    job = start_job()
    job.ranks[0].start("hang()")
    job.finding("missing")
    command = [sys.executable, "-m", "nbflight", "status", "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watching:
        assert any("1 (culprit)" in line for line in watching.stdout)
        assert (
            main(["status"])
            == main(["status", "--desync"])
            == main(["dump", "-o", "new/"])
            == main(["abort"])
            == 0
        )
        assert any("Healthy" in line for line in watching.stdout)
        job.client.stop()
        assert "has ended" in watching.stdout.read()

    printed = capsys.readouterr().out
    assert "waiting in all_reduce #1 for" in printed
    assert "Aborted: `nbflight abort` was run. Rank 1" in printed
    assert len(list(Path("new").glob("*.nbflight"))) == 1


def test_commands_say_which_job_they_need(start_job, capsys, monkeypatch):
    monkeypatch.setattr("nbflight.scan.discovery.find_jobs", list)  # Other tests have ranks on this host.
    assert main(["status"]) == 2
    ids = [start_job(0).folder.id for _ in range(2)]
    assert main(["abort"]) == main(["dump", "../x"]) == 2
    none, several, unknown = capsys.readouterr().err.splitlines()
    assert "no job is running" in none
    assert all(id_ in several for id_ in ids)
    assert "no job '../x'" in unknown


def test_a_long_root_works_and_is_private(monkeypatch, root):
    deep = root / ("long" * 30)
    deep.mkdir(mode=0o755)
    monkeypatch.setenv("NBFLIGHT_DIR", str(deep))
    client = Client(registry.create_job("test", kinds.NOTEBOOK, Settings(), 1))
    assert client.status()["job"]["world_size"] == 1
    assert deep.stat().st_mode & 0o777 == 0o700
    with pytest.raises(FlightError, match="no call"):
        client.call("poll")
    with pytest.raises(FlightError):
        client.view({"cursor": 5})
    client.stop()


def test_a_root_of_another_user_is_refused(monkeypatch, root):
    monkeypatch.setattr(os, "getuid", lambda: root.stat().st_uid + 1)
    with pytest.raises(FlightError, match="another user"):
        registry.list_jobs()


def test_the_client_and_job_folders_import_nothing_heavy():
    code = "import sys, nbflight.cli; print({'numpy', 'zmq', 'rich'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


FULL_DISK = """
import os, subprocess, sys
from contextlib import suppress
from nbflight.errors import FlightError
from nbflight.job import kinds, registry
from nbflight.job.client import Client
from nbflight.job.settings import Settings
client = Client(registry.create_job("test", kinds.NOTEBOOK, Settings(dump_prefix=f"{registry.root()}/"), 1))
command = [sys.executable, sys.argv[1], str(client.folder.path), "0", "1", "600"]
with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as rank:
    rank.stdout.readline()
    with suppress(OSError):
        (registry.root() / "filler").write_bytes(bytes(1 << 23))
    print("all_reduce(times=20000); print('unharmed', flush=True)", file=rank.stdin)
    print(rank.stdout.readline(), client.abort()["stuck"], client.status()["messages"])
    try:
        registry.create_job("second", kinds.NOTEBOOK, Settings())
    except FlightError as error:
        print(error)
    client.stop()
"""


def test_a_full_disk_gives_a_warning_and_no_harm(root):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=6m none "$0" && exec "$@"', str(root)]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], check=False).returncode:
        pytest.skip("cannot mount a small disk here")
    printed = subprocess.check_output([*mounted, sys.executable, "-c", FULL_DISK, str(PUPPET)], text=True)
    assert printed.startswith("unharmed\n [] ")
    assert "Warning: the dump was not written" in printed
    assert "cannot make a job" in printed
