"""The monitor's threads outlive their errors."""

from pathlib import Path

from tests.launch.support import free_port, job_in
from tests.monitor.multihost.test_hosts import SECRET, operations
from tests.support.waiting import wait_for

# In the monitor, each file named fail-* makes one call fail.
FAULTS = """
import os, sys, threading
def failing(function, name, is_meant):
    def call(*arguments):
        if is_meant(*arguments) and os.path.exists(path := os.path.join({folder!r}, "fail-" + name)):
            os.remove(path)
            raise RuntimeError("made to fail")
        return function(*arguments)
    return call
if "nbflight.monitor.main" in " ".join(sys.orig_argv):
    from nbflight.monitor.multihost import wire
    wire.pack = failing(wire.pack, "pack", lambda batch: any(len(it.records) for _, it in batch.updates))
    threading.Thread.start = failing(threading.Thread.start, "thread", lambda it: "_serve" in it.name)
"""


def test_a_relay_and_a_socket_go_on_after_an_error_and_lose_nothing(puppets, root, monkeypatch):
    Path("sitecustomize.py").write_text(FAULTS.format(folder=str(Path.cwd())))
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=":")
    linked = {"NBFLIGHT_MONITOR": f"127.0.0.1:{free_port()}", "NBFLIGHT_SECRET": SECRET}
    ranks = [
        puppets("key", [rank], 2, environment=linked | {"NBFLIGHT_DIR": str(root / str(rank))})[0]
        for rank in range(2)
    ]
    near = job_in(root / "0")
    near.wait_for_states("running", "running")

    Path("fail-pack").touch()
    ranks[1].do("all_reduce(times=3)")
    wait_for(lambda: operations(near) == [0, 3], "the batch that failed")
    Path("fail-thread").touch()
    assert operations(near) == [0, 3]
    assert not list(Path().glob("fail-*"))
