"""``nbflight run``: torchrun, recorded."""

from __future__ import annotations

import argparse
import math
import os
import shlex
import shutil
import socket
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nbflight.cli.launch import options
from nbflight.cli.launch.exec import execute
from nbflight.errors import FlightError
from nbflight.job import kinds, registry
from nbflight.job.client import Client
from nbflight.job.folder import ENDING
from nbflight.job.settings import Settings

_SUMMARY = "run a script under torchrun, and name the rank and the line if it hangs"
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
    options.add_options(parser)
    return parser


def _split(words: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Our options, torchrun's, and the script with its own, which may have the same names as ours."""
    ours = list[str]()
    torchruns = list[str]()
    rest = list(words)
    while rest and rest[0].startswith("-"):
        if rest[0] == "--":
            return ours, torchruns, rest[1:]
        name, has_value, _ = rest[0].replace("_", "-").partition("=")
        alone = (
            has_value
            or name in (*_SWITCHES, *options.SWITCHES)
            or (name not in options.NAMES and "".join(rest[1:2]).endswith(".py"))
        )
        taken, rest = (rest[:1], rest[1:]) if alone else (rest[:2], rest[2:])
        if name in (*options.NAMES, *options.SWITCHES, *_HELP):
            ours += [name + taken[0][len(name) :], *taken[1:]]
        elif (
            name != "--run-path"
        ):  # Its workers become ranks too late to be recorded; plain ones run the same script.
            torchruns += taken
    return ours, torchruns, rest


def _run(arguments: argparse.Namespace) -> int:
    ours, torchruns, script = _split(arguments.words)
    chosen = _parser().parse_args(ours)
    if not script:
        raise FlightError("name the script to run, as in `nbflight run --nproc-per-node 2 train.py`")
    names = {word.replace("_", "-") for word in torchruns}
    if names.isdisjoint(("-m", "--module", "--no-python")) and _is_another_launcher(script[0]):
        words = shlex.join([*ours, "--", *script])
        raise FlightError(f"`run` starts a Python script under torchrun. Use: nbflight exec {words}")
    if not find_spec("torch"):
        raise FlightError("nbflight run needs PyTorch, which is not installed: pip install torch")
    is_one_process = names <= {"--standalone", "--nproc-per-node=1", "--nproc-per-node", "1"}
    if is_one_process and not any(name.startswith("PET_") for name in os.environ):
        # torchrun would have the ranks of a script that spawns its own wait for a store that nobody serves.
        return execute([sys.executable, "-u", *script], chosen, _world_of_one())
    return _torchrun(torchruns + script, Path(script[0]).name, chosen)


def _is_another_launcher(word: str) -> bool:
    return word.endswith(".sh") or (not Path(word).exists() and shutil.which(word) is not None)


def _world_of_one() -> dict[str, str]:
    """What torchrun tells its only worker."""
    with socket.create_server(("localhost", 0)) as free:
        return {
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": str(free.getsockname()[1]),
            **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0"),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"), "1"),
        }


def _torchrun(words: list[str], name: str, chosen: argparse.Namespace) -> int:
    """The job is made first, so that it covers every attempt, and workers that have made no group yet."""
    from nbflight.cli.launch.command import Command
    from nbflight.cli.launch.jobs import Jobs

    abort_after = options.abort_after(chosen)
    environment = options.environment(chosen)
    environment.pop("TORCHELASTIC_RUN_ID", None)
    settings = Settings.from_environment(environment)
    jobs = Jobs(settings, abort_after, chosen.fail_on)
    folder = registry.create_job(name, kinds.LAUNCHED, settings, abort_after=abort_after)
    jobs.wrapper.note_job(folder.id)
    environment["NBFLIGHT_JOB"] = str(folder.path)
    command = Command([sys.executable, "-m", "torch.distributed.run", *words], environment, own_session=True)
    # When the monitor ends the ranks, torchrun leaves by itself, unless it is told to restart them.
    restarts = "PET_MAX_RESTARTS" in os.environ or any(word.startswith("--max") for word in words)
    end_at: float | None = None

    def prevent_restarts() -> None:
        nonlocal end_at
        if end_at is None and (folder.path / ENDING).exists():
            end_at = time.monotonic() + (0 if restarts else settings.abort_wait + 5)
        if end_at is not None and time.monotonic() >= end_at:
            end_at = math.inf
            command.process.terminate()

    status = jobs.follow(command, prevent_restarts)
    was_ended = (folder.path / ENDING).exists()
    try:
        Client(folder).finish()
    except FlightError as error:  # The monitor then keeps the folder as a black box.
        print(f"nbflight: {error}", file=sys.stderr)
        return status or int(was_ended)
    Client(folder).stop()
    jobs.wait_for_verdicts(command)
    return status or int(was_ended or jobs.has_failed)
