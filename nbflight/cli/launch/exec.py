"""``nbflight exec``: any command, recorded."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping

from nbflight.cli.launch import options
from nbflight.errors import FlightError
from nbflight.job.settings import Settings

_SUMMARY = "run any command, and record the ranks that it starts or is"
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # As a shell has them.


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "exec",
        help=_SUMMARY,
        usage="%(prog)s [options] -- COMMAND...",
        description=f"{_SUMMARY.capitalize()}. Signals, the terminal and the exit status pass through.",
        epilog="example: nbflight exec -- accelerate launch train.py",
    )
    options.add_options(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    parser.set_defaults(handler=_exec)


def _exec(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise FlightError("name the command to run, as in `nbflight exec -- python train.py`")
    return execute(words, arguments, {})


def execute(words: list[str], arguments: argparse.Namespace, defaults: Mapping[str, str]) -> int:
    from nbflight.cli.launch.command import Command
    from nbflight.cli.launch.jobs import Jobs

    abort_after = options.abort_after(arguments)
    environment = options.environment(arguments)
    jobs = Jobs(Settings.from_environment(environment), abort_after, arguments.fail_on)
    try:
        command = Command(words, {**environment, **defaults, **jobs.wrapper.to_environment()})
    except OSError as error:
        print(f"nbflight: cannot run {words[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    status = jobs.follow(command)
    jobs.wait_for_verdicts(command)
    return status or int(jobs.has_failed)
