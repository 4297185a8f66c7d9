"""``nbflight demo``: JupyterLab, on a copy of the tour."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from nbflight.errors import FlightError

COPY = "nbflight-tour.ipynb"
_TOUR = Path(__file__).with_name("tour.ipynb")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="open the tour in JupyterLab",
        description=f"Open the tour in JupyterLab. It is copied to {COPY} here, unless that file exists.",
        add_help=False,
        prefix_chars="\0",  # Every option is JupyterLab's.
    )
    parser.add_argument(
        "options", nargs="*", metavar="OPTION", help="for JupyterLab: --no-browser, --port 8890"
    )
    parser.set_defaults(handler=lambda arguments: _demo(parser, arguments.options))


def _demo(parser: argparse.ArgumentParser, options: list[str]) -> NoReturn:
    if {"-h", "--help"} & set(options):
        parser.print_help()
        parser.exit()
    if missing := [package for package in ("jupyterlab", "torch") if find_spec(package) is None]:
        raise FlightError(f"the tour needs more than is installed: pip install {' '.join(missing)}")
    _copy_tour()
    # Containers run as root. The server still asks for its token.
    as_root = ["--allow-root"] if os.geteuid() == 0 and "--allow-root" not in options else []
    lab = [sys.executable, "-m", "jupyterlab", COPY, f"--LabApp.default_url=/lab/tree/{COPY}"]
    os.execv(sys.executable, [*lab, *as_root, *options])


def _copy_tour() -> None:
    tour = _TOUR.read_bytes()
    try:
        with suppress(FileExistsError), Path(COPY).open("xb") as copy:
            copy.write(tour)
    except OSError as error:
        raise FlightError(f"cannot write {COPY} in this folder ({error.strerror})") from None
