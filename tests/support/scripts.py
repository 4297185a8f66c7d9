"""Ranks as plain processes, each running the same few lines."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from nbflight.job.client import Client
from nbflight.job.registry import list_jobs
from nbflight.rank.environment import sharing_environment
from tests.support.waiting import wait_for

REPOSITORY = Path(__file__).resolve().parents[2]
START = """
import os, sys, time, nbflight
nbflight.record()
import torch, torch.distributed as dist
rank, backend = int(os.environ["RANK"]), os.environ.get("BACKEND", "gloo")
device = torch.device("cuda:0" if backend == "nccl" else "cpu")
world_size = int(os.environ["WORLD_SIZE"])
dist.init_process_group(backend, f"file://{os.getcwd()}/store", rank=rank, world_size=world_size)
dist.all_reduce(torch.ones(1, device=device))
"""


class Scripts:
    def __init__(self, folder, code, size=1, **variables):
        self.folder = Path(folder)
        self.name = f"{self.folder.name}.py"
        (self.folder / self.name).write_text(textwrap.dedent(code))
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)]))
        shared = (
            os.environ | {"WORLD_SIZE": str(size), "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"} | variables
        )
        self.processes = [self._start(rank, shared) for rank in range(size)]

    def _start(self, rank, environment):
        with (self.folder / f"{rank}.log").open("w") as log:
            environment = environment | sharing_environment(rank) | {"RANK": str(rank)}
            command = [sys.executable, self.name]
            return subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        jobs = self._jobs()
        for rank, process in enumerate(self.processes):
            process.kill()
            process.wait()
            print(f"rank {rank}: {self.output(rank)}")
        for job in jobs:
            Client(job).stop()

    def _jobs(self):
        return [job for job in list_jobs() if job.name == self.name and job.running]

    def monitor(self):
        return Client(wait_for(self._jobs, "the job")[-1])

    def output(self, rank=0):
        return (self.folder / f"{rank}.log").read_text()

    def wait_for_output(self, text, rank=0):
        wait_for(lambda: text in self.output(rank) or self.processes[rank].poll() is not None, repr(text))
        assert text in self.output(rank), self.output(rank)

    def wait_for_verdict(self, text):
        monitor = self.monitor()
        return wait_for(lambda: text in (verdict := monitor.status()["verdict"]) and verdict, repr(text))

    def wait(self):
        """The exit statuses."""
        return [process.wait(90) for process in self.processes]
