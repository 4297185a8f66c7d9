import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from nbflight.job.client import Client
from tests.support.waiting import wait_for

PUPPET = Path(__file__).with_name("puppet.py")


class Puppet:
    def __init__(self, job, rank, world_size, timeout_s=600, environment=None):
        command = [sys.executable, str(PUPPET), str(job), str(rank), str(world_size), str(timeout_s)]
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | (environment or {}),
        )
        self.pid = self.process.pid

    def ready(self):
        assert self.process.stdout.readline() == "ready\n"

    def start(self, statement):
        print(statement, file=self.process.stdin, flush=True)

    def ask(self, expression):
        self.start(f"print(repr({expression}), flush=True)")
        return eval(self.process.stdout.readline())

    def do(self, statement):
        self.start(statement)
        self.ask("None")

    def kill(self):
        self.process.kill()
        self.process.wait()
        for stream in (self.process.stdin, self.process.stdout):
            with suppress(OSError):
                stream.close()


class Job:
    """A job folder, its client and its ranks."""

    def __init__(self, folder, ranks):
        self.folder, self.client, self.ranks = folder, Client(folder), ranks

    def states(self):
        return [rank["state"] for rank in self.client.status()["ranks"]]

    def wait_for_states(self, *states):
        wait_for(lambda: self.states() == list(states), f"the states {states}")

    def finding(self, kind):
        def found():
            return [each for each in self.client.status()["diagnosis"]["findings"] if each["kind"] == kind]

        return wait_for(found, f"a finding of kind {kind}")[0]

    def dumps(self, label):
        return [dump["path"] for dump in self.client.status()["dumps"] if dump["label"] == label]

    def message(self, words):
        def found():
            return [each["text"] for each in self.client.status()["messages"] if words in each["text"]]

        return wait_for(found, f"a message with {words!r}")[0]


def monitors(folder):
    """The monitor processes of a job, or of all jobs in a root."""
    path = str(getattr(folder, "path", folder))
    found = []
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or [""]
        if words[-1].startswith(path) and words[1:2] == ["-c"] and "nbflight.monitor.main" in words[2]:
            found.append(process)
    return found


def restart_monitor(job):
    (monitor,) = wait_for(lambda: monitors(job.folder), "a monitor")
    monitor.kill()
    wait_for(lambda: not is_running(monitor.pid) and monitors(job.folder), "a rank to start another")


def listening_ports(process):
    return [each.laddr for each in process.net_connections("inet") if each.status == psutil.CONN_LISTEN]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
