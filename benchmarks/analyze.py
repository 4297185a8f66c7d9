"""The whole of `nbflight analyze` on large PyTorch dumps, beside bare unpickling and torchfrtrace.

    python -m benchmarks.analyze [--ranks 128 1024] [--entries 2000] [--repeats 3]

Bare unpickling is one process that loads each dump and drops it, with the garbage collector off, which is
its fastest. Times are the best of the repeats; CPU time and memory include child processes.
"""

import argparse
import json
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from nbflight.formats.pytorch import writer
from nbflight.recording.model import Frame
from tests.support.synthetic import culprit_of, synthetic_recording

STACK_DEPTH = 30
TORCHFRTRACE_UP_TO = 128
UNPICKLE = """
import gc, pathlib, pickle, sys
gc.disable()
for path in pathlib.Path(sys.argv[1]).iterdir():
    pickle.loads(path.read_bytes())
"""


def write_dumps(folder, ranks, entries):
    recording = synthetic_recording(ranks, entries, "missing")
    outer = [
        Frame(f"/env/site-packages/torch/nn/modules/m{depth}.py", depth, "call")
        for depth in range(STACK_DEPTH)
    ]
    recording.stacks = [(*stack, *outer)[:STACK_DEPTH] for stack in recording.stacks]
    writer.write(recording, folder)
    for path in folder.iterdir():  # In PyTorch's own dumps, entries share frames but not lists of them.
        dump = pickle.loads(path.read_bytes())
        for entry in dump["entries"]:
            entry["frames"] = list(entry["frames"])
        path.write_bytes(pickle.dumps(dump, 2))


def cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(*arguments):
    """Seconds, seconds of CPU, peak megabytes and output."""
    began = time.perf_counter()
    cpu = cpu_of_children()
    peak = 0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=output, stderr=subprocess.DEVNULL
        )
        while process.returncode is None:
            with suppress(psutil.Error):
                family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
        output.seek(0)
        return time.perf_counter() - began, cpu_of_children() - cpu, peak / 1e6, output.read()


def compare(folder, ranks, repeats):
    commands = {
        "nbflight analyze": ("-m", "nbflight", "analyze", folder, "--json"),
        "unpickling": ("-c", UNPICKLE, folder),
    }
    if ranks <= TORCHFRTRACE_UP_TO:
        commands["torchfrtrace"] = ("-m", "torch.distributed.flight_recorder.fr_trace", folder)
    best = {name: min(measure(*command) for _ in range(repeats)) for name, command in commands.items()}
    ours = best["nbflight analyze"]
    assert json.loads(ours[3])["findings"][0]["culprits"] == [culprit_of(ranks)]
    for name, (seconds, cpu, megabytes, _) in best.items():
        ratio = f"{seconds / ours[0]:7.2f} x nbflight's time"
        print(f"  {name:18}{seconds:7.2f} s{cpu:7.2f} s CPU{megabytes:7.0f} MB{ratio}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--entries", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as name:
            write_dumps(Path(name), ranks, options.entries)
            size = sum(path.stat().st_size for path in Path(name).iterdir())
            print(f"{ranks} ranks x {options.entries} entries, {size / 1e6:.0f} MB, {os.cpu_count()} cores")
            compare(Path(name), ranks, options.repeats)


if __name__ == "__main__":
    main()
