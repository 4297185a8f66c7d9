"""A real rank process without torch, which runs the statements that a test sends it.

It has the real recorder, heartbeat, watchdog, GIL checker and abort; only its collectives are made up.
"""

import ctypes
import runpy
import sys
import threading
import time
from pathlib import Path

from nbflight.errors import Aborted
from nbflight.job import registry
from nbflight.job.folder import JobFolder
from nbflight.job.settings import Settings
from nbflight.protocol.states import OpState
from nbflight.rank.library import Library
from nbflight.rank.session import Session
from nbflight.recording.model import Group

job, rank, world_size, timeout_s = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])
joins = not job.startswith("/")
folder = registry.join_job(job, "puppets", Settings.from_environment()) if joins else JobFolder(job)
session = Session(folder, rank, world_size)
worlds = {}
caught = []


def issue(size=4):
    if session.epoch not in worlds:
        worlds[session.epoch] = session.count(
            Group("0", "default_pg", tuple(range(world_size)), "gloo", timeout_s)
        )
    shapes, dtypes = ((size,),), ("float32",)
    return session.recorder.issue(
        worlds[session.epoch], ("all_reduce", shapes, shapes, dtypes, dtypes, "sum")
    )


def all_reduce(size=4, times=1):
    for _ in range(times):
        session.recorder.finish(issue(size), OpState.COMPLETED)


def hang():
    issue()
    while True:
        time.sleep(0.05)


def raised_in(path):
    try:
        runpy.run_path(str(Path(path).absolute()))
    except Exception as error:
        return error


def hold_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def deadlock_with_gil():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def spin_with_gil():
    return 7**10**10


def in_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def set_when_file_exists(event, path):
    while not Path(path).exists():
        time.sleep(0.05)
    event.set()


def block(step):
    """Make a step of the watchdog or of an abort wait for the event that this returns."""
    go = threading.Event()
    session.libraries.append(type("Blocking", (Library,), {step: lambda self: go.wait()})())
    return go


print("ready", flush=True)
while True:
    try:
        if not (line := sys.stdin.readline()):
            break
        exec(line)
    except Aborted as error:
        caught.append(str(error))
        # For a test that cannot ask: an abort may swallow the question.
        (folder.directory / f"aborted-{rank}").touch()
