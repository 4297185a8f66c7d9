"""The ``nbflight`` command. Each module here adds its subcommands and imports what they need late."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from nbflight import __version__
from nbflight.cli import analyze, build, demo, doctor, export, inspect, jobs, scan
from nbflight.cli.launch import exec as exec_command
from nbflight.cli.launch import run
from nbflight.errors import FlightError

UNUSABLE_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="nbflight",
        description="Find the rank and the line behind a hang in distributed PyTorch.",
        epilog="`nbflight COMMAND --help` says more. In a notebook, begin with `%load_ext nbflight`.",
    )
    parser.add_argument("--version", action="version", version=f"nbflight {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, exec_command, run, scan, analyze, export, jobs, inspect, doctor, build):
        module.add_commands(commands)
    if not (sys.argv[1:] if argv is None else argv):
        parser.print_help(sys.stderr)
        parser.exit(UNUSABLE_INPUT)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.handler(arguments))
    except FlightError as error:
        print(f"nbflight: {error}", file=sys.stderr)
        return UNUSABLE_INPUT
