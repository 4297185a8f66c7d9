"""``nbflight analyze``."""

from __future__ import annotations

import argparse
import json

PATH_HELP = "a .nbflight file, PyTorch Flight Recorder dumps, or a folder, zip or tar archive of either"
_EXIT_STATUS = {"healthy": 0, "fault": 1, "inconclusive": 3}


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "analyze",
        help="say which rank and line are at fault in a recording or in PyTorch's dumps",
        description="Say which rank and which line are at fault. Needs neither torch nor a GPU.",
        epilog="Exit status: 0 healthy, 1 a fault, 2 input that cannot be used, 3 inconclusive.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help=PATH_HELP)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the diagnosis as one JSON object")
    form.add_argument(
        "--desync",
        action="store_true",
        help="also list, for each group, the last operation that each rank entered and finished",
    )
    parser.set_defaults(handler=_analyze)


def _analyze(arguments: argparse.Namespace) -> int:
    from nbflight.diagnosis.report import describe, desync_report
    from nbflight.diagnosis.verdict import diagnose
    from nbflight.formats.loading import load

    recording = load(*arguments.paths)
    diagnosis = diagnose(recording)
    print(json.dumps(diagnosis.to_dict()) if arguments.json else describe(diagnosis))
    if arguments.desync:
        print(f"\n{desync_report(recording)}")
    return _EXIT_STATUS[diagnosis.status]
