import os
import random
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

import nbflight
from nbflight.job.folder import DESCRIPTION, JobFolder
from tests.monitor.support import Job
from tests.support.waiting import wait_for

HERE = Path(__file__).parent
JOB = HERE / "job.py"
RUN = (sys.executable, "-m", "nbflight", "run")
EXEC = (sys.executable, "-m", "nbflight", "exec")
_chance = random.SystemRandom()


def free_port():
    """Below those that the kernel hands out, one of which NCCL could take before the job binds it."""
    while True:
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port := _chance.randrange(10_000, 29_000))),
        ):
            return port


def one_host(ranks=2):
    return "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()


class Launch:
    """A launcher's process, with its output in a file."""

    def __init__(self, command, environment, log):
        self._log = log
        variables = os.environ | {name: str(value) for name, value in environment.items()}
        variables.pop("PYTEST_CURRENT_TEST", None)
        with log.open("w") as file:
            self.process = subprocess.Popen(list(map(str, command)), env=variables, stdout=file, stderr=file)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for_output(self, words):
        wait_for(lambda: self.process.poll() is not None or words in self.output, f"the words {words!r}", 180)
        assert words in self.output

    def wait(self):
        return self.process.wait(180)

    def close(self):
        print(self.output)
        if self.process.poll() is None:
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            self.process.kill()
        self.process.wait()


def job_in(root):
    """The one job under a root, once it is there."""
    (description,) = wait_for(lambda: list(Path(root).glob(f"*/{DESCRIPTION}")), "the job", 180)
    return Job(JobFolder(description.parent), [])


def hang_in(job, op="all_reduce", seq=None):
    """The finding about that operation. A slow start can give one about an earlier operation before it."""

    def found():
        findings = job.client.status()["diagnosis"]["findings"]
        return [each for each in findings if each["op"] == op and seq in (None, each["seq"])]

    return wait_for(found, f"a finding about {op}", 180)[0]


def verdict(path):
    return [(finding.kind, finding.culprits) for finding in nbflight.load(path).diagnose().findings]
