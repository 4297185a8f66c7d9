"""Scrubbing and exporting a large recording, beside one diagnosis of all of it.

python -m benchmarks.large_recording [MILLIONS_OF_OPERATIONS]
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from nbflight.diagnosis.verdict import diagnose
from nbflight.formats import nbflight_file, perfetto
from nbflight.formats.pytorch import writer
from nbflight.view import html
from nbflight.view.feed import Feed
from tests.support.synthetic import synthetic_recording

RANKS = 8


def cpu_s(work, *arguments):
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def scrub():
    recording = synthetic_recording(RANKS, 2_000_000 // RANKS, "missing")
    whole = cpu_s(diagnose, recording)
    feed = Feed.of(recording)
    length = feed.update()["now"]
    first, *later = (cpu_s(feed.moment, length * step / 10) for step in range(1, 10))
    median = statistics.median(later)
    print(f"scrub, 2 million: {median:.2f} s ({median / whole:.2f}x a diagnosis); the first {first:.2f} s")


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def export(millions):
    recording = synthetic_recording(RANKS, int(millions * 1e6) // RANKS, "missing")
    whole = cpu_s(diagnose, recording)
    for name, module in {
        "html": html,
        "nbflight": nbflight_file,
        "perfetto": perfetto,
        "torch": writer,
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            if not (child := os.fork()):  # For a peak of memory that is this export's own.
                took = cpu_s(module.write, recording, Path(folder, "out"))
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
                print(
                    f"{name:9}{took:6.1f} s ({took / whole:4.1f}x a diagnosis), peak {peak:5.0f} MB",
                    flush=True,
                )
                os._exit(0)
            os.waitpid(child, 0)
    print(f"The loaded recording alone: {resident_mb():.0f} MB", flush=True)


if __name__ == "__main__":
    scrub()
    sys.stdout.flush()
    export(float(sys.argv[1]) if sys.argv[1:] else 5)
