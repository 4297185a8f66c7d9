"""The time to scan a stuck job of 8 ranks, beside one py-spy of one rank.

python -m benchmarks.scan
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from nbflight.job.py_spy import find_py_spy
from tests.support.waiting import wait_for

RANKS = 8
STUCK = Path(__file__).parents[1] / "tests" / "scan" / "stuck.py"


def timed(*command):
    began = time.perf_counter()
    output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False).stdout
    return time.perf_counter() - began, output


if __name__ == "__main__":
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}"]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*torchrun, STUCK, "sleeps"], cwd=folder, **quiet) as job:
            try:
                wait_for(lambda: len(list(Path(folder).glob("ready-*"))) == RANKS, "the ranks", 300)
                one = timed(find_py_spy(), "dump", "--pid", psutil.Process(job.pid).children()[0].pid)[0]
                seconds, verdict = timed(sys.executable, "-m", "nbflight", "scan", job.pid)
            finally:
                job.terminate()
    print(f"{RANKS} ranks: {seconds:.1f} s, of which 2 s are watching; one py-spy {one:.2f} s\n{verdict}")
