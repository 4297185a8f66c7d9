"""``nbflight analyze``."""

from __future__ import annotations

import argparse
import json

from nbflight.cli import fail_on

PATH_HELP = "a .nbflight file, PyTorch Flight Recorder dumps, or a folder, zip or tar archive of either"


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "analyze",
        help="say which rank and line are at fault in a recording or in PyTorch's dumps",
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
    from nbflight.diagnosis.report import describe, desync_report
    from nbflight.diagnosis.verdict import diagnose
    from nbflight.formats.loading import load
    from nbflight.view.variables import stacks_and_variables

    recording = load(*arguments.paths)
    diagnosis = diagnose(recording)
    print(
        json.dumps({**diagnosis.to_dict(), "stacks": stacks_and_variables(recording)})
        if arguments.json
        else describe(diagnosis)
    )
    if arguments.desync:
        print(f"\n{desync_report(recording)}")
    return fail_on.exit_status(diagnosis.to_dict(), arguments.fail_on)
