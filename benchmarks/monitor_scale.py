"""The monitor's cost: when idle, over a million operations, and with 1,024 ranks behind real relays.

    python -m benchmarks.monitor_scale [idle] [million] [scale] [--ranks 1024] [--hosts 8]

Ranks are simulated: a process for each host writes their real ring files. Monitor, relays and the
encrypted link are the real ones, all on this machine, so they share its cores with the simulators.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import socket
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from nbflight.job import registry
from nbflight.job.client import Client
from nbflight.job.folder import JOURNAL, JobFolder
from nbflight.job.settings import Settings
from nbflight.protocol.states import OpState
from nbflight.recording.ring import layout
from nbflight.recording.ring.writer import RingWriter

TICK_S = 0.05
SITES = 10  # Distinct calls in a step, each with its own shape and stack.
NEVER = 1 << 62


class SimulatedRank:
    def __init__(self, folder, rank, world_size):
        started = psutil.Process().create_time()
        about = {"rank": rank, "world_size": world_size, "pid": os.getpid(), "started": started}
        self.rank, self.world = rank, list(range(world_size))
        self.ring = RingWriter(
            folder.path / f"rank-{rank}-{os.getpid()}.ring", folder.settings.buffer_size, about
        )
        self.ring.write_slot(layout.STATUS, {"state": "running", "since_ns": time.time_ns()})
        self.calls = {}

    def _define(self, size):
        if "group" not in self.ring.defined:
            self.ring.define(
                "group", {"type": "group", "fields": {"name": "0", "ranks": self.world, "backend": "nccl"}}
            )
            self.calls.clear()
        group = self.ring.defined["group"]
        tensors = {"input_shapes": [[size]], "input_dtypes": ["float32"], "reduce_op": "sum"}
        call = self.ring.log({"type": "signature", "fields": {"op": "all_reduce", **tensors}})
        line = size % SITES + 1
        frames = [["train.py", line + 100 * depth, "step", "loss.backward()"] for depth in range(12)]
        stack = self.ring.defined.get(line) or self.ring.define(line, {"type": "stack", "frames": frames})
        self.calls[size] = group, call, stack
        return self.calls[size]

    def issue(self, size, now_ns, completes=True):
        """Like a real rank's, its latest operation is open whenever the monitor looks."""
        writer = self.ring
        if completes and writer.head:
            writer.update(writer.head - 1, OpState.COMPLETED, 0, now_ns, now_ns)
        writer.append(*(self.calls.get(size) or self._define(size)), writer.head + 1, -1, now_ns, 0)

    def complete(self, now_ns):
        self.ring.update(self.ring.head - 1, OpState.COMPLETED, 0, now_ns, now_ns)


class Plan:
    """Shared by the simulators, which so issue the same operations at the same times."""

    def __init__(self, rate, distinct=False):
        self.rate, self.distinct = rate, distinct
        self.began, self.odd_at, self.stop_at = (multiprocessing.RawValue("q", NEVER) for _ in range(3))
        self.written = multiprocessing.RawArray("q", 1 << 16)  # By the first rank of each host.

    def all_written(self, layout):
        return min(self.written[ranks.start] for ranks in layout)

    def due(self):
        return max(int((time.time_ns() - self.began.value) / 1e9 * self.rate), 0)


def simulate(root, ranks, world_size, settings, plan, ready):
    os.environ["NBFLIGHT_DIR"] = str(root)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The monitor would print its findings.
    folder = registry.join_job("benchmark", "simulated", settings)
    simulated, issued = [SimulatedRank(folder, rank, world_size) for rank in ranks], 0
    ready.wait()
    while True:
        now_ns, last = time.time_ns(), plan.stop_at.value
        # In small steps, as the monitor would otherwise be blamed for this process's own bursts.
        due = min(plan.due(), last + 1, issued + int(2 * plan.rate * TICK_S) + 1)
        for rank in simulated:
            is_culprit = rank.rank == world_size - 1
            for index in range(issued, due):
                size = (index if plan.distinct else index % SITES) + SITES
                if is_culprit and index == last:
                    rank.complete(now_ns)
                else:
                    rank.issue(size + SITES * (is_culprit and index == plan.odd_at.value), now_ns)
            rank.ring.words[layout.AT_HEARTBEAT] = rank.ring.words[layout.AT_WATCHDOG] = now_ns
        issued = plan.written[ranks.start] = max(issued, due)
        time.sleep(max(TICK_S - (time.time_ns() - now_ns) / 1e9, 0))


@contextmanager
def simulated_job(layout, plan, **settings):
    """Yields the client, and the processes of the monitor and of the relays."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as base, socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}" if len(layout) > 1 else ""
        os.environ.update(NBFLIGHT_MONITOR=address, NBFLIGHT_SECRET=os.urandom(16).hex())
        probe.close()
        roots, ready = (
            [Path(base) / str(host) for host in range(len(layout))],
            multiprocessing.Barrier(len(layout) + 1),
        )
        common = layout[-1].stop, Settings(dump_prefix=f"{base}/", on_fault="report", **settings), plan, ready
        hosts = [
            multiprocessing.Process(target=simulate, args=(*own, *common))
            for own in zip(roots, layout, strict=True)
        ]
        for host in hosts:
            host.start()
        monitors = []
        try:
            ready.wait(120)
            client = Client(JobFolder(next(roots[0].iterdir())))
            wait_until(client, lambda status: {rank["state"] for rank in status["ranks"]} == {"running"})
            monitors = [monitor_of(root) for root in roots]
            plan.began.value = time.time_ns()
            yield client, monitors[0], monitors[1:]
        finally:
            for process in [*monitors, *hosts]:
                process.kill()
            psutil.wait_procs(monitors, 5)


def monitor_of(root):
    processes = psutil.process_iter(["cmdline"])
    return next(
        each for each in processes if "".join((each.info["cmdline"] or [])[-1:]).startswith(f"{root}/")
    )


def wait_until(client, condition):
    deadline = time.monotonic() + 120
    while not condition(status := client.status()):
        assert time.monotonic() < deadline, status["verdict"]
        time.sleep(0.1)
    return status


def cores(processes, seconds):
    def used():
        return [sum(process.cpu_times()[:2]) for process in processes]

    before = used()
    time.sleep(seconds)
    return [(after - first) / seconds for first, after in zip(before, used(), strict=True)]


def own_megabytes(process):
    """Without the rings, which are the ranks' memory, mapped."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def idle(_):
    with simulated_job([range(8)], Plan(rate=100)) as (_, monitor, _):
        busy = cores([monitor], 10)[0]
    with simulated_job([range(8)], Plan(rate=0)) as (_, monitor, _):
        print(f"idle, 8 ranks: the monitor takes {cores([monitor], 20)[0]:.2%} of a core (target: under 2%)")
    print(f"8 ranks x 100 operations a second: {busy:.1%} of a core")


def million(_):
    print("4 ranks, every shape different:\n  operations  monitor's memory  lost  status")
    with simulated_job([range(4)], Plan(rate=2500, distinct=True)) as (client, monitor, _):
        for total in range(200_000, 1_000_001, 200_000):
            status = wait_until(
                client, lambda status, total=total: 4 * status["ranks"][0]["operations"] >= total
            )
            lost = sum(rank["lost"] for rank in status["ranks"])
            print(
                f"  {total:10,}  {own_megabytes(monitor):13.0f} MB  {lost:4}  {status['diagnosis']['status']}"
            )


def scale(options):
    edges = [0, *(8 + (options.ranks - 8) * host // options.hosts for host in range(options.hosts + 1))]
    layout, plan = [range(*pair) for pair in itertools.pairwise(edges)], Plan(rate=100)
    print(f"{options.ranks:,} ranks x 100 operations a second, through {options.hosts} relays:")
    with simulated_job(layout, plan) as (client, monitor, relays):
        for period in ("first", "second", "third"):
            used = cores([monitor, *relays], 10)
            written, status = plan.all_written(layout), client.status()
            slow_s = max(plan.due() - plan.all_written(layout), 0) / plan.rate
            lag_s = max(written - min(rank["operations"] for rank in status["ranks"]), 0) / plan.rate
            lost, verdict = sum(rank["lost"] for rank in status["ranks"]), status["diagnosis"]["status"]
            print(
                f"  {period:6} 10 s: monitor {used[0]:.0%} of a core and {own_megabytes(monitor):.0f} MB, "
                f"all relays {sum(used[1:]):.0%}; {lag_s:.2f} s behind, {lost} lost, {verdict}"
                + f" (the simulators are {slow_s:.1f} s late: this machine is too busy)"
                * (slow_s > 1)
            )
        took_s = time_verdict(client, plan, layout, plan.stop_at, "missing")
        print(f"  a skipped operation: verdict after {took_s:.2f} s (target: the stall time of 5 s, plus 1)")
    plan = Plan(rate=100)
    with simulated_job(layout, plan) as (client, _, _):
        time.sleep(8)
        took_s = time_verdict(client, plan, layout, plan.odd_at, "mismatch")
        print(f"  a silent mismatch: verdict after {took_s:.2f} s (target: 1 s)")


def time_verdict(client, plan, layout, trigger, kind):
    def is_told():  # Reading the monitor's journal costs it nothing.
        messages = client.folder.read(JOURNAL).get("messages", [])
        return any(re.match(rf"\[{kind}.*[Rr]ank {layout[-1][-1]} ", each["text"]) for each in messages)

    trigger.value = plan.due() + 50
    # A hang begins with the first rank that waits. A mismatch is there once every rank has its say.
    pick = max if kind == "missing" else min
    while pick(plan.written[ranks.start] for ranks in layout) <= trigger.value:
        time.sleep(0.005)
    began = time.monotonic()
    while not is_told():
        assert time.monotonic() - began < 60, client.status()["verdict"]
        time.sleep(0.02)
    return time.monotonic() - began


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    parts = {"idle": idle, "million": million, "scale": scale}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--hosts", type=int, default=8, help="relays; the monitor's own host has 8 ranks")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments)
