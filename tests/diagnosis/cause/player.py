"""Runs a program's ranks in turn with the real recorder and no torch, until they would hang.

The program calls ``dist.all_reduce(x)``, ``dist.barrier()`` and ``dist.broadcast(x)``. They move no data.
``dist.backward(loss)`` stands for DDP's, and reduces unless the loss is 0. A rehearsal counts each rank's
calls, which tells where each would block.
"""

import os
import runpy
import sys
import tempfile
import traceback
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

from nbflight.job.folder import JobFolder
from nbflight.job.kinds import NOTEBOOK
from nbflight.job.registry import _make
from nbflight.job.settings import Settings
from nbflight.protocol.states import RankState
from nbflight.rank import stacks
from nbflight.rank.session import Session
from nbflight.recording.collector.black_box import read_rings
from nbflight.recording.model import Group

# nbflight takes code for a library's by its file's name.
_DIST = compile(
    """
def all_reduce(x=None): call("all_reduce")
def broadcast(x=None): call("broadcast")
def barrier(): call("barrier")
""",
    "/site-packages/torch/distributed/distributed_c10d.py",
    "exec",
)
_AUTOGRAD = compile(
    'def backward(loss): loss and call("all_reduce")', "/site-packages/torch/autograd/__init__.py", "exec"
)
HAS_TRAIL = sys.version_info >= (3, 12)


def run(path, rank, world_size, call):
    functions = {"call": call}
    exec(_DIST, functions)
    exec(_AUTOGRAD, functions)
    given = {"rank": rank, "world_size": world_size, "dist": SimpleNamespace(**functions)}
    return runpy.run_path(str(path), given, "__main__")


def play(source, world_size=3, trail=True):
    """The recording of the job, ten seconds after it has hung."""
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "train.py")
        path.write_text(source)
        calls = [[] for _ in range(world_size)]
        for rank, own in enumerate(calls):
            run(path, rank, world_size, own.append)
        agreed = sum(1 for _ in takewhile(lambda ops: len(set(ops)) == 1, zip(*calls, strict=False)))
        folder = _make("test", NOTEBOOK, Settings(trail=trail, buffer_size=256), origin_pid=0)
        for rank in range(world_size):
            if not (child := os.fork()):
                _be_rank(path, folder, rank, world_size, agreed)
            assert os.waitpid(child, 0)[1] == 0
        recording = _read(folder)
        folder.remove()
    return recording


def _read(folder):
    recording = read_rings(folder.path)
    for rank in recording.ranks:  # They ran one after another, so the first ones seem to have died.
        if rank.state is RankState.DEAD:
            recording.ranks[rank.rank] = replace(rank, state=RankState.RUNNING, ended=False, detail="")
    recording.job.taken_ns += 10**10
    return recording


def _be_rank(path, folder, rank, world_size, agreed):
    JobFolder.ensure_monitor = lambda _: None
    # The frames of the tests and of pytest must not pass for the program's.
    outside = {frame.f_code.co_filename for frame in stacks.outwards(sys._getframe())}
    stacks._OWN_FOLDER = (stacks._OWN_FOLDER, *outside)
    try:
        session = Session(folder, rank, world_size)
        world = session.count(Group("0", "default_pg", tuple(range(world_size)), "gloo", 600))
        inner = {"session": session, "world": world, "agreed": agreed, "os": os}
        exec(_CALL, inner)
        session.namespace = run(path, rank, world_size, inner["call"])
        session.snapshots.take_at_end(file=str(path))
        session.close()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


_CALL = compile(
    """
def call(op):
    operation = session.recorder.issue(world, (op,))
    if operation.id < agreed:
        return session.recorder.finish(operation)
    session.status.sample(0)
    session.snapshots.take()
    os._exit(0 if session.recorder.on else 1)
""",
    "/site-packages/torch/distributed/stand_in.py",
    "exec",
)
