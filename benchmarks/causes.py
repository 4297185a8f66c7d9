"""Runs programs with known faults under `nbflight run`, and scores the causes that it gives.

python -m benchmarks.causes [-v] PROGRAM_OR_FOLDER...

A program's docstring begins as in "ranks 3, culprits 1 or 0,2." Each line that would be a right cause ends in
"# FAULT". With ", nccl" the program needs a GPU.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbflight
from nbflight.diagnosis.report import describe

HAS_GPU = Path("/dev/nvidiactl").exists()


def diagnose(program, ranks):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "nbflight", "run", "--on-hang", "abort", "--abort-after", "6"]
        command += ["--standalone", "--nproc-per-node", ranks, str(program.absolute())]
        subprocess.run(command, cwd=folder, capture_output=True, timeout=200, check=False)
        return nbflight.load(folder).diagnose()


def score(program):
    """The outcome in a word, and the verdict."""
    text = program.read_text()
    ranks, culprits, needs_gpu = re.match(r'"""ranks (\d+), culprits (.+?)(, nccl)?\.', text).groups()
    if needs_gpu and not HAS_GPU:
        return "skipped", ""
    diagnosis = diagnose(program, ranks)
    finding = next((each for each in diagnosis.findings if each.is_fault), None)
    cause = finding and finding.cause
    lines = {number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# FAULT")}
    if not cause:
        return "no cause", describe(diagnosis)
    if cause.line not in lines or Path(cause.file).name != program.name:
        return "WRONG AND CERTAIN" if cause.certain else "wrong", describe(diagnosis)
    is_blamed = culprits == "any" or ",".join(map(str, finding.culprits)) in culprits.split(" or ")
    return ("right" if is_blamed else "right line, wrong ranks"), describe(diagnosis)


def main(paths, is_verbose):
    programs = [it for path in map(Path, paths) for it in (sorted(path.glob("*.py")) or [path])]
    outcomes = Counter()
    with ThreadPoolExecutor(2) as pool:
        for program, (outcome, verdict) in zip(programs, pool.map(score, programs), strict=True):
            outcomes[outcome] += 1
            print(f"{program.name:36}{outcome}", flush=True)
            if is_verbose or outcome not in ("right", "skipped"):
                print(verdict, end="\n\n", flush=True)
    print(f"Python {sys.version.split()[0]}: {dict(outcomes)}")


if __name__ == "__main__":
    main([word for word in sys.argv[1:] if word != "-v"], "-v" in sys.argv)
