"""Jobs and their status, drawn for a terminal. All that comes from a job is text, never markup."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from nbflight.job.folder import JobFolder
from nbflight.job.messages import JobState, RankSummary
from nbflight.job.state import when_it_stood
from nbflight.text.escaping import printable
from nbflight.text.phrases import duration, numbers, rank_list

_FOLD_ABOVE = 16
_SHOWN = 5
_COLOURS = {"fault": "red", "attention": "yellow", "waiting": "yellow", "warning": "yellow"}
_STATES = {"gil": "GIL held", "stopped": "suspended", "unknown": "not heard from"}


def show(view: RenderableType) -> None:
    console = Console()
    # A pipe has no width, and grep wants whole lines.
    (console if console.is_terminal else Console(width=1000)).print(view)


@contextmanager
def live() -> Iterator[Callable[[JobState | None, str], None]]:
    """On a terminal, redraws in place. To a pipe or a file, prints when a state or a finding changes."""
    console = Console()
    printed: object = None

    def update(status: JobState | None, notice: str) -> None:
        nonlocal printed
        view = Group(*([status_view(status)] if status else []), Text(printable(notice), "bold yellow"))
        essentials = status and _essentials(status), notice
        if console.is_terminal:
            screen.update(view, refresh=True)
        elif essentials != printed:
            printed = essentials
            show(view)

    with Live(console=console, auto_refresh=False) as screen:
        yield update


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Shown only on a terminal. It takes the share that is done."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=1)
        yield lambda share: bar.update(task, completed=share)


def _essentials(status: JobState) -> object:
    """The parts of a status whose change is worth printing it again."""
    findings = [(finding["kind"], finding["culprits"]) for finding in status["diagnosis"]["findings"]]
    return (
        status["headline"]["level"],
        findings,
        [rank["state"] for rank in status["ranks"]],
        status["messages"][-1:],
    )


def _table(headings: Iterable[str], rows: Iterable[tuple[Iterable[object], str]]) -> Table:
    table = Table(*headings, box=None, pad_edge=False)
    for cells, style in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in cells), style=style)
    return table


def job_list(jobs: list[JobFolder]) -> RenderableType:
    if not jobs:
        return Text("No job is running on this host, and none has crashed.")
    rows = [
        (
            job.id,
            "running" if job.running else "crashed",
            job.kind.name,
            duration(time.time_ns() - job.created_ns),
            job.name,
        )
        for job in jobs
    ]
    return _table(("JOB", "STATE", "KIND", "AGE", "NAME"), [(row, "") for row in rows])


def status_view(status: JobState) -> RenderableType:
    job = status["job"]
    diagnosis = status["diagnosis"]
    attempt = f", attempt {job['attempt']}" if job["attempt"] else ""
    title = Text(printable(f"Job {job['id']}: {job['label']}, {job['world_size']} ranks{attempt}"), "bold")
    if not status["ranks"]:
        return Group(title, Text(status["verdict"] if status["outcome"] else "No rank has started yet."))
    culprits = {rank for finding in diagnosis["findings"] for rank in finding["culprits"]}
    rows = [
        (_row(alike, alike[0]["rank"] in culprits), "red" if alike[0]["rank"] in culprits else "")
        for alike in _fold(status["ranks"], culprits)
    ]
    ranks = _table(("RANK", "STATE", "OPERATIONS", "HEARTBEAT", "HOST", "PID"), rows)
    # Messages of the kind "echo" repeat the findings and dumps, which are shown here anyway.
    news = [message["text"] for message in status["messages"] if message["kind"] == "event"][-_SHOWN:]
    news += [printable(f"Dump: {dump['path']}") for dump in status["dumps"][-_SHOWN:]]
    if (fault := status["last_fault"]) and not status["outcome"]:
        news.insert(0, printable(f"{when_it_stood(status, fault)}: {fault['summary']}"))
    verdict = Text(status["verdict"], _COLOURS.get(status["headline"]["level"], ""))
    news += _recorders(status["ranks"])
    return Group(title, verdict, Text(), ranks, *([Text(), Text("\n".join(news))] if news else []))


def _recorders(ranks: list[RankSummary]) -> list[str]:
    """Which tap is in use, and whether NCCL's plugin is."""
    alike: dict[tuple[str, str], list[int]] = {}
    for rank in ranks:
        for part, state in (("Tap", rank["tap"]), ("NCCL plugin", rank["plugin"])):
            alike.setdefault((part, state), []).append(rank["rank"])
    return [
        printable(f"{part}{'' if len(some) == len(ranks) else f' on {rank_list(some)}'}: {state}.")
        for (part, state), some in alike.items()
        if state
    ]


def _fold(ranks: list[RankSummary], culprits: set[int]) -> Iterable[list[RankSummary]]:
    folded: dict[Hashable, list[RankSummary]] = {}
    for rank in ranks:
        alike = rank["state"], rank["is_paused"], rank["ended"], rank["waiting_in"], rank["rank"] in culprits
        folded.setdefault(alike if len(ranks) > _FOLD_ABOVE else rank["rank"], []).append(rank)
    return folded.values()


def _row(alike: list[RankSummary], blamed: bool) -> list[object]:
    first = alike[0]
    hosts = {rank["host"] for rank in alike}
    state = _STATES.get(first["state"], first["state"])
    if first["ended"] and first["state"] in ("running", "idle", "gil", "stopped"):
        state = "ended"
    elif first["is_paused"]:
        state = "paused in the debugger"
    elif first["state"] == "running" and first["waiting_in"]:
        state = f"waiting in {first['waiting_in']} for {duration((first['waiting_s'] or 0) * 1e9)}"
    ages = [rank["heartbeat_age_s"] for rank in alike if rank["heartbeat_age_s"] is not None]
    return [
        numbers([rank["rank"] for rank in alike]) + (" (culprit)" if blamed else ""),
        f"{state}: {first['detail']}" if first["detail"] else state,
        f"{min(rank['operations'] for rank in alike):,}",
        f"{duration(max(ages) * 1e9)} ago" if ages else "",
        first["host"] if len(hosts) == 1 else f"{len(hosts)} hosts",
        (first["pid"] or "") if len(alike) == 1 else "",
    ]
