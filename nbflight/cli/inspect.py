"""``nbflight inspect``."""

from __future__ import annotations

import argparse
import json

from nbflight.errors import FlightError
from nbflight.job import registry
from nbflight.job.client import Client
from nbflight.text.rank_lists import parse_numbers


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "inspect",
        help="evaluate an expression on each rank of a running job, also while it hangs",
        description="Evaluate an expression on each rank, or list the variables that differ between ranks.",
        epilog="Exit status: 0, or 1 if some rank did not answer.",
    )
    add = parser.add_argument
    add("expression", nargs="?", default="", metavar="EXPR", help="Python, such as 'len(loader)'")
    add("--job", metavar="JOB", help="its id, or the start of it (default: the only job)")
    add("--ranks", metavar="LIST", help="such as 0,2-3 (default: all)")
    add("--frame", type=int, default=0, metavar="N", help="count N of your own frames outwards (default: 0)")
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(handler=_inspect)


def _inspect(arguments: argparse.Namespace) -> int:
    from nbflight.view.variables import describe

    folder = registry.find_job(arguments.job)
    if not folder.running:
        raise FlightError(f"job {folder.id} has ended; `nbflight status --json` has its last variables")
    client = Client(folder)
    world_size = client.overview()["job"]["world_size"]
    ranks = parse_numbers(arguments.ranks, world_size) if arguments.ranks else None
    inspected = client.inspect(arguments.expression, ranks, arguments.frame)
    print(json.dumps(inspected) if arguments.json else describe(inspected, not arguments.expression))
    return int(bool(inspected["unanswered"]))
