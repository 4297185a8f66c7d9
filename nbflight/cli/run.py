"""``nbflight run``: torchrun, recorded."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nbflight.errors import FlightError
from nbflight.job import kinds
from nbflight.job.settings import Settings, seconds

_SUMMARY = "run a script under torchrun, and name the rank and the line if it hangs"
_OWN_OPTIONS = ("--out", "--stall-after", "--on-hang", "--abort-after")
_HELP = ("-h", "--help")
# torchrun's options that take no value, which is all that it takes to find where the script begins.
_SWITCHES = ("--standalone", "-m", "--module", "--no-python", "--run-path", "--virtual-local-rank", *_HELP)


def add_commands(commands: Any) -> None:
    # With no prefix of its own, this parser leaves every word to `_split`.
    parser = commands.add_parser("run", help=_SUMMARY, prefix_chars="\0", add_help=False)
    parser.add_argument("words", nargs=argparse.REMAINDER)
    parser.set_defaults(handler=_run)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nbflight run",
        usage="%(prog)s [options] TORCHRUN_ARGS SCRIPT ARGS",
        description=f"{_SUMMARY.capitalize()}. Other options go to torchrun. Fails if the job does.",
        epilog="example: nbflight run --on-hang abort --nproc-per-node 4 train.py --epochs 3",
    )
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
        help="report: only watch; abort: also end a suspected hang, and allow no restart "
        "(default: a proven fault ends the job, after the dump)",
    )
    parser.add_argument(
        "--abort-after",
        metavar="S",
        type=seconds,
        help="with --on-hang abort, how long a suspected fault may last (default: its group's timeout)",
    )
    return parser


def _split(words: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Our options, torchrun's, and the script with its own, which may have the same names as ours."""
    ours, torchruns, rest = list[str](), list[str](), list(words)
    while rest and rest[0].startswith("-"):
        if rest[0] == "--":
            return ours, torchruns, rest[1:]
        name, has_value, _ = rest[0].replace("_", "-").partition("=")
        alone = (
            has_value
            or name in _SWITCHES
            or (name not in _OWN_OPTIONS and "".join(rest[1:2]).endswith(".py"))
        )
        taken, rest = (rest[:1], rest[1:]) if alone else (rest[:2], rest[2:])
        if name in (*_OWN_OPTIONS, *_HELP):
            ours += [name + taken[0][len(name) :], *taken[1:]]
        elif (
            name != "--run-path"
        ):  # Its workers become ranks too late to be recorded; plain ones run the same script.
            torchruns += taken
    return ours, torchruns, rest


def _run(arguments: argparse.Namespace) -> int:
    from nbflight.job import registry, torchrun

    ours, torchruns, script = _split(arguments.words)
    options = _parser().parse_args(ours)
    if not script:
        raise FlightError("name the script to run, as in `nbflight run --nproc-per-node 2 train.py`")
    if options.abort_after and options.on_hang != "abort":
        raise FlightError("--abort-after needs --on-hang abort")
    if not find_spec("torch"):
        raise FlightError("nbflight run needs PyTorch, which is not installed: pip install torch")
    abort_after = (options.abort_after or 0) if options.on_hang == "abort" else None
    folder = registry.create_job(
        Path(script[0]).name, kinds.LAUNCHED, _settings(options), abort_after=abort_after
    )
    outcome = torchrun.run(folder, torchruns + script)
    if outcome.recording:
        _conclude(outcome.recording, failed=outcome.status != 0)
    return outcome.status


def _settings(options: argparse.Namespace) -> Settings:
    settings = Settings.from_environment()
    if options.out:
        out = Path(options.out).expanduser()
        try:  # Better to hear of it now than after the job has hung.
            out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=out).close()
        except OSError as error:
            raise FlightError(f"--out {options.out} is not a folder to write to: {error.strerror}") from None
        settings = replace(settings, dump_prefix=f"{out}{os.sep}")
    if options.on_hang:
        settings = replace(settings, on_fault="report" if options.on_hang == "report" else "stop")
    return replace(settings, stall_after=options.stall_after or settings.stall_after)


def _conclude(path: str, failed: bool) -> None:
    """The verdict comes last, since torchrun's own report has scrolled the earlier one away."""
    from nbflight.diagnosis.report import describe
    from nbflight.formats.loading import load

    if failed and (diagnosis := load(path).diagnose()).status != "healthy":
        print(f"\nnbflight: {describe(diagnosis)}", file=sys.stderr)
    print(f"nbflight: The job is recorded: nbflight analyze {shlex.quote(path)}", file=sys.stderr)
