"""The time and memory to read a large log, beside `grep -c` on the same file.

python -m benchmarks.logs [GIGABYTES]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.formats.logs.writing import dump_signal, timeout

NOISE = (
    "2026-03-14 09:26:53 [rank3]: step 120450 | loss 2.3141 | lr 3.0e-04 | 41,022 tokens/s\n"
    "node-7:4105:4230 [1] NCCL INFO AllReduce: opCount 1d6 count 7976 datatype 7 op 0 root 0 [nranks=8]\n"
    " 45%|████▌     | 4500/10000 [1:02:03<1:15:51,  1.21it/s]\r"
).encode()


def measure(*command):
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - began, usage.ru_maxrss / 1024, output


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for gigabytes in (0.1, float(sys.argv[1]) if sys.argv[1:] else 1.0):
            with path.open("wb") as file:
                while file.tell() < gigabytes * 1e9:
                    file.write(NOISE * 10_000)
                file.write("\n".join([*timeout(0, 6), *dump_signal(1, 5, 5)]).encode())
            plain = measure("grep", "-c", "Watchdog caught", path)[0]
            seconds, memory, verdict = measure(sys.executable, "-m", "nbflight", "analyze", path)
            assert "Rank 1 never called" in verdict
            print(f"{gigabytes:4g} GB: {seconds:5.1f} s, {seconds / plain:.0f}x grep, {memory:.0f} MiB")
