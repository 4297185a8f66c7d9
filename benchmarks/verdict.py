"""The time from each of the gallery's faults to its verdict, beside PyTorch's own timeout.

    python -m benchmarks.verdict [--backend gloo|nccl] [NAME ...]

A fault is dated from the first call of an operation that the finding gives as evidence, which is early: the
evidence may be complete only later. A verdict counts once its kind, culprits and line are all right.
The monitor is asked every 20 ms; a view shows the verdict up to its own refresh interval later.
"""

import argparse
import tempfile

from nbflight.job.settings import Settings
from tests.gallery.programs import PROGRAMS
from tests.gallery.stage import Stage

PYTORCH_TIMEOUT_S = 600
FAULTS = [name for name, program in PROGRAMS.items() if program.is_fault]


def seconds_to_verdict(stage, program):
    run = stage.begin(program)
    if run.wait_for_verdict():
        return None
    finding = next(each for each in run.status["diagnosis"]["findings"] if each["kind"] == program.kind)
    evidence = {tuple(pair) for pair in finding["evidence"]}
    rows = run.dump().operations[["rank", "id", "issued_ns"]].tolist()
    fault_ns = min((issued for *key, issued in rows if tuple(key) in evidence), default=finding["since_ns"])
    run.finish()
    return (run.verdict_ns - fault_ns) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--stall-after", type=float, default=Settings.stall_after)
    parser.add_argument("names", nargs="*", default=FAULTS, metavar="NAME")
    arguments = parser.parse_args()
    programs = [PROGRAMS[name] for name in arguments.names]
    print("| Fault | Finding | Verdict | Target | Sooner than PyTorch's timeout |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(folder, arguments.backend, arguments.stall_after)
        try:
            for program in (each for each in programs if arguments.backend == "nccl" or not each.needs_gpu):
                print(row(program, seconds_to_verdict(stage, program), arguments.stall_after), flush=True)
        finally:
            stage.close()


def row(program, seconds, stall_after):
    target = 1 if program.proven else stall_after + 1
    finding = f"{program.kind}, {'proven' if program.proven else 'suspected'}"
    if seconds is None:
        return f"| {program.name} | {finding} | wrong | {target:g} s | |"
    met = "" if seconds <= target else ", missed"
    sooner = PYTORCH_TIMEOUT_S / seconds
    return f"| {program.name} | {finding} | {seconds:.2f} s | {target:g} s{met} | {sooner:,.0f}x |"


if __name__ == "__main__":
    main()
