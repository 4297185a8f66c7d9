"""The options that ``exec`` and ``run`` share."""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

from nbflight.cli import fail_on
from nbflight.errors import FlightError
from nbflight.job.settings import seconds

NAMES = ("--out", "--stall-after", "--on-hang", "--abort-after", "--on-finding", "--fail-on")
SWITCHES = ("--check-values",)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", help="where dumps and the recording go (default: nbflight-dumps)"
    )
    parser.add_argument(
        "--stall-after",
        metavar="S",
        type=seconds,
        help="seconds of waiting before a rank is suspected (default: 5)",
    )
    parser.add_argument(
        "--on-hang",
        choices=("report", "abort"),
        help="report: only watch; abort: also end a suspected hang "
        "(default: a proven fault ends the job, after the dump)",
    )
    parser.add_argument(
        "--abort-after",
        metavar="S",
        type=seconds,
        help="with --on-hang abort, how long a suspected fault may last (default: its group's timeout)",
    )
    parser.add_argument(
        "--on-finding", metavar="COMMAND", help="a shell command that gets each finding's JSON on its input"
    )
    parser.add_argument(
        "--check-values",
        action="store_true",
        help="warn of NaN, replicas that drift, ranks that read the same data, and crossed keys",
    )
    fail_on.add_option(parser, "also fail if a job ends with a finding of at least this severity")


def abort_after(options: argparse.Namespace) -> float | None:
    """How long a suspected fault may last: 0 for its group's timeout, and None for ever."""
    if options.abort_after and options.on_hang != "abort":
        raise FlightError("--abort-after needs --on-hang abort")
    return (options.abort_after or 0) if options.on_hang == "abort" else None


def environment(options: argparse.Namespace) -> dict[str, str]:
    """This process's environment, with the settings that the options stand for."""
    chosen = {
        "NBFLIGHT_DUMP_PREFIX": options.out and f"{_writable(options.out)}{os.sep}",
        "NBFLIGHT_STALL_AFTER": options.stall_after,
        "NBFLIGHT_ON_FAULT": options.on_hang and ("report" if options.on_hang == "report" else "stop"),
        "NBFLIGHT_ON_FINDING": options.on_finding,
        "NBFLIGHT_CHECK_VALUES": options.check_values,
    }
    return os.environ | {name: str(value) for name, value in chosen.items() if value}


def _writable(out: str) -> Path:
    """Better to hear of it now than after the job has hung."""
    folder = Path(out).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise FlightError(f"--out {out} is not a folder to write to: {error.strerror}") from None
    return folder
