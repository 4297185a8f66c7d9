"""What may follow ``%flight`` and ``%%ranks``, and the help on it."""

from __future__ import annotations

import argparse
import re
import shlex
from typing import Any, NoReturn

from nbflight.errors import FlightError
from nbflight.job.settings import seconds
from nbflight.protocol.checks import CHECKS

MAX_RANKS = 64  # Each is a process of some hundred megabytes on this one machine.


_INSPECT_OPTION = re.compile(r"(?<!\S)(--ranks|--frame)[ =]\s*([\d,-]+)")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FlightError(f"{message} (see `{self.prog} --help`)")


def parse(line: str) -> argparse.Namespace | None:
    """None when the line asked for help, which has then been printed."""
    try:
        words = _inspect_words(line) or shlex.split(line)
    except ValueError as error:
        raise FlightError(f'{error}: put "double quotes" around a path with a quote in it') from None
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    try:
        return _parser().parse_args(_without_comment(words))
    except SystemExit:
        return None


def _inspect_words(line: str) -> list[str]:
    """An expression is Python, so its quotes and spaces stay as they were typed."""
    command, _, rest = line.strip().partition(" ")
    if command != "inspect" or rest.strip() in ("-h", "--help"):
        return []
    options = [f"{name}={value}" for name, value in _INSPECT_OPTION.findall(rest)]
    return [command, *options, "--", _INSPECT_OPTION.sub("", rest).strip()]


def command_names() -> list[str]:
    return [name for action in _parser()._actions for name in action.choices or ()]


def _without_comment(words: list[str]) -> list[str]:
    return words[: words.index("#")] if "#" in words else words


def _rank_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f"expected 1 to {MAX_RANKS} ranks, not {text!r}")
    return int(text)


def _parser() -> _Parser:
    parser = _Parser(
        prog="%flight", description="Run, watch and rescue a distributed job. Alone, it shows the live view."
    )
    parser.set_defaults(command="show")
    commands = parser.add_subparsers(metavar="COMMAND", prog="%flight")

    def command(name: str, summary: str, more: str = "") -> _Parser:
        added = commands.add_parser(name, help=summary, description=f"{summary} {more}")
        added.set_defaults(command=name)
        return added

    _add_start(command("start", "Start the ranks and show the live view.", "Run code on them with %%ranks."))
    command("stop", "End the ranks, or detach from an attached job.", "The ranks' variables are lost.")
    _add_looking(command)
    _add_rescuing(command)
    _add_moving(command)
    return parser


def _add_start(start: _Parser) -> None:
    add = start.add_argument
    add(
        "-n",
        dest="count",
        metavar="N",
        type=_rank_count,
        help="how many ranks (default: one for each GPU, or else 2)",
    )
    add("--backend", choices=("auto", "nccl", "gloo"), default="auto", help="auto is NCCL if there is a GPU")
    add("--gpus", metavar="LIST", help="which of the visible GPUs to use, such as 0,1 (default: all)")
    add("--stall-after", type=seconds, metavar="S", help="suspect a hang after S seconds (default: 5)")
    add("--timeout", type=seconds, metavar="S", help="the group's timeout in seconds (default: PyTorch's)")


def _add_looking(command: Any) -> None:
    command("status", "Print each rank's state, and the verdict.")
    command("why", "Print the verdict, and how far each rank has come in each group.")
    inspect = command(
        "inspect",
        "Evaluate an expression on each rank, also while the ranks are blocked.",
        "Alone, it lists the variables that differ between ranks.",
    )
    inspect.add_argument(
        "expression", nargs="?", default="", metavar="EXPR", help="Python, such as len(loader)"
    )
    inspect.add_argument("--ranks", metavar="LIST", help="such as 0,2-3 (default: all)")
    inspect.add_argument(
        "--frame", type=int, default=0, metavar="N", help="count N of your own frames outwards"
    )
    check = command(
        "check",
        "Compare the replicas bit for bit, and look for NaN and inf, now.",
        "With --on or --off, it switches the checks that run during training instead.",
    )
    for switch in ("on", "off"):
        check.add_argument(
            f"--{switch}", nargs="+", default=[], choices=CHECKS, metavar="KIND", help=", ".join(CHECKS)
        )
    command("wait", "Wait for the cell that is running in the background, and show its output.")
    dump = command("dump", "Write all ranks to one .nbflight file.", "The job is not disturbed.")
    dump.add_argument("words", nargs="*", metavar="PATH", help="default: a new file in nbflight-dumps/")
    replay = command("replay", "Show a dump in the view.", "It needs no ranks, no torch and no GPU.")
    replay.add_argument(
        "words",
        nargs="+",
        metavar="PATH",
        help="a .nbflight file, or PyTorch's dumps: files, folder or archive",
    )
    attach = command(
        "attach", "Show a job that is already running.", "status, why, dump and abort then go to it."
    )
    attach.add_argument(
        "job",
        nargs="?",
        metavar="JOB",
        help="the start of an id from `nbflight jobs` (default: the only job)",
    )


def _add_rescuing(command: Any) -> None:
    command("abort", "Dump, free every rank and rebuild the groups.", "The ranks keep their variables.")
    command(
        "dismiss",
        "Clear the warnings about values and those that an abort has left, once you have seen to them.",
    )
    restart = command(
        "restart",
        "Replace a rank that is dead or cannot be freed.",
        "It loses its variables; the others keep theirs. The job is aborted and its groups are rebuilt.",
    )
    restart.add_argument("words", nargs="+", metavar="RANK", help="a rank, or a list such as 0,2-3")
    repair = command("repair", "Copy one rank's DDP models and their optimizers to all the others.")
    repair.add_argument(
        "--from", dest="source", metavar="RANK", default="0", help="whose to copy (default: 0)"
    )


def _add_moving(command: Any) -> None:
    push = command(
        "push",
        "Copy variables from the notebook to every rank.",
        "A function then uses the rank's globals, and brings along those that the rank lacks.",
    )
    push.add_argument("words", nargs="+", metavar="NAME", help="a variable, function, class or module")
    pull = command(
        "pull",
        "Copy variables from the ranks to the notebook.",
        "Each becomes a list with one value for each rank. Tensors arrive on the CPU.",
    )
    pull.add_argument("words", nargs="+", metavar="NAME", help="a variable that the ranks have")
    pull.add_argument("--from", dest="source", metavar="RANK", help="take this rank's value, and not a list")
