"""``nbflight analyze``."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from nbflight.cli import fail_on

if TYPE_CHECKING:
    from nbflight.recording.model import Recording

PATH_HELP = "a .nbflight file, PyTorch Flight Recorder dumps, a log, or a folder, zip or tar archive of them"


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "analyze",
        help="say which rank and line are at fault in a recording, in PyTorch's dumps or in a log",
        description="Say which rank and which line are at fault. Needs neither torch nor a GPU.",
        epilog=fail_on.EPILOG,
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help=PATH_HELP)
    fail_on.add_option(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the diagnosis as one JSON object")
    form.add_argument(
        "--desync",
        action="store_true",
        help="also list, for each group, the last operation that each rank entered and finished",
    )
    parser.set_defaults(handler=_analyze)


def _analyze(arguments: argparse.Namespace) -> int:
    from nbflight.diagnosis.report import desync_report
    from nbflight.formats.loading import load

    recording = load(*arguments.paths)
    status = print_verdict(recording, arguments.json, arguments.fail_on)
    if arguments.desync:
        print(f"\n{desync_report(recording)}")
    return status


def print_verdict(recording: Recording, as_json: bool, severity: str | None) -> int:
    """Returns the exit status."""
    from nbflight.diagnosis.report import describe
    from nbflight.diagnosis.verdict import diagnose
    from nbflight.view.variables import stacks_and_variables

    diagnosis = diagnose(recording)
    report = diagnosis.to_dict()
    print(
        json.dumps({**report, "stacks": stacks_and_variables(recording)}) if as_json else describe(diagnosis)
    )
    return fail_on.exit_status(report, severity)
