"""``nbflight doctor``."""

from __future__ import annotations

import argparse


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check what works in this environment, and say how to fix the rest",
        description="Check this environment, and run a recorded collective. Put the output in a bug report.",
        epilog="Exit status: 0, or 1 if a job cannot be run and recorded here.",
    )
    parser.set_defaults(handler=_doctor)


def _doctor(_arguments: argparse.Namespace) -> int:
    from concurrent.futures import ThreadPoolExecutor

    from nbflight.cli.doctor import host, trial
    from nbflight.text.escaping import printable

    parts = (
        host.versions,
        trial.run,
        host.job_folder,
        host.shared_memory,
        host.tracing,
        host.jupyter,
        host.compiler,
    )
    has_failed = False
    with ThreadPoolExecutor(len(parts)) as pool:
        for checks in pool.map(lambda part: list(part()), parts):
            for check in checks:
                has_failed |= check.result == "FAIL"
                print(f"{check.result:5}{check.subject:15}{printable(check.text)}", flush=True)
                if check.fix:
                    print(f"{'':20}Fix: {printable(check.fix)}", flush=True)
    return int(has_failed)
