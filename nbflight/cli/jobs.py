"""``nbflight jobs``, ``status``, ``dump`` and ``abort``: reach a job that is running, or what one left."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nbflight.cli import fail_on
from nbflight.errors import FlightError
from nbflight.job import ended_jobs, registry
from nbflight.job.client import Client
from nbflight.job.messages import JobState

_WATCH_INTERVAL_S = 0.5


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    def add(
        name: str, handler: Callable[[argparse.Namespace], int], summary: str, of_job: bool = True
    ) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        if of_job:
            parser.add_argument(
                "job", nargs="?", metavar="JOB", help="its id, or the start of it (default: the only job)"
            )
        parser.set_defaults(handler=handler)
        return parser

    listing = add("jobs", _jobs, "list your jobs on this host, running and crashed", of_job=False)
    listing.add_argument(
        "--clean", action="store_true", help="save what crashed jobs left as dumps, and remove it"
    )
    status = add("status", _status, "show what each rank is doing, and the verdict")
    fail_on.add_option(status, "exit as analyze does, with 1 for a finding of at least this severity")
    modes = status.add_mutually_exclusive_group()
    modes.add_argument("--json", action="store_true", help="print the job's state as one JSON object")
    modes.add_argument("--watch", action="store_true", help="keep it up to date until Ctrl-C")
    modes.add_argument(
        "--desync", action="store_true", help="list the last operations of each rank in each group"
    )
    dump = add("dump", _dump, "write all ranks to one .nbflight file, also after a crash")
    dump.add_argument(
        "-o", "--out", metavar="PATH", help="a file or a folder (default: with the job's other dumps)"
    )
    add("abort", _abort, "dump, then free the ranks; a job under `nbflight run` or `exec` is ended")


def _jobs(arguments: argparse.Namespace) -> int:
    from nbflight.monitor import black_box
    from nbflight.text.escaping import printable
    from nbflight.view import terminal

    if arguments.clean:
        lines = black_box.clean(registry.root(), Path.cwd(), keep=0)
        print("\n".join(map(printable, lines)) or "No crashed job has left anything.")
    else:
        terminal.show(terminal.job_list(registry.list_jobs()))
    return 0


def _status(arguments: argparse.Namespace) -> int:
    from nbflight.diagnosis.report import desync_report
    from nbflight.monitor import black_box
    from nbflight.scan.discovery import find_job_or_offer
    from nbflight.view import terminal
    from nbflight.view.variables import stacks_and_variables

    folder = find_job_or_offer(arguments.job)
    if arguments.desync:
        print(Client(folder).desync() if folder.running else desync_report(black_box.read(folder)))
        return 0
    if arguments.watch and folder.running:
        with suppress(KeyboardInterrupt):
            _watch(Client(folder))
        return 0
    state = Client(folder).status(fresh=True) if folder.running else black_box.final_state(folder)
    if arguments.json:
        stacks = Client(folder).stacks() if folder.running else stacks_and_variables(black_box.read(folder))
        print(json.dumps({**state["diagnosis"], **state, "stacks": stacks}))
    else:
        terminal.show(terminal.status_view(state))
    return fail_on.exit_status(state["diagnosis"], arguments.fail_on) if arguments.fail_on else 0


def _watch(client: Client) -> None:
    from nbflight.view import terminal

    ended_jobs.subscribe()
    with terminal.live() as update:
        status: JobState | None = None
        while client.folder.running or client.folder.wait_until_restored():
            try:
                status = client.status()
                notice = ""
            except FlightError as error:
                notice = f"This is stale: {error}." if client.folder.running else ""
            update(status, notice)
            time.sleep(_WATCH_INTERVAL_S)
        final = ended_jobs.wait_for(client.folder)
        update(final, "" if final else "Its last verdict is not known.")
    print(f"Job {client.folder.id} has ended.")


def _dump(arguments: argparse.Namespace) -> int:
    from nbflight.formats import nbflight_file
    from nbflight.monitor import black_box

    folder = registry.find_job(arguments.job)
    out = arguments.out
    if out and out.endswith("/"):
        with suppress(OSError):
            Path(out).expanduser().mkdir(parents=True, exist_ok=True)
    if folder.running:
        print(Client(folder).dump(out))
        return 0
    path = Path(out or ".").expanduser().absolute()
    path = path / black_box.dump_name(folder) if path.is_dir() else path
    nbflight_file.write(black_box.read(folder), path)
    print(path)
    return 0


def _abort(arguments: argparse.Namespace) -> int:
    from nbflight.job.state import describe_abort
    from nbflight.text.escaping import printable

    result = Client(registry.find_job(arguments.job)).abort("`nbflight abort` was run")
    lines = describe_abort(result)
    print("\n".join(map(printable, lines)))
    return int(bool(result["stuck"]))
