"""One method for each ``%flight`` command."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from IPython.display import display

from nbflight.errors import Aborted, FlightError
from nbflight.job.client import Client
from nbflight.job.kinds import NOTEBOOK_RANK
from nbflight.job.messages import RecoveryReport
from nbflight.job.settings import Settings, notebook_policy
from nbflight.job.state import when_it_stood
from nbflight.notebook.abort import commands as recovery
from nbflight.notebook.cells import Cell
from nbflight.notebook.kernels import devices, transfer
from nbflight.notebook.kernels.cell_run import CellRun
from nbflight.notebook.kernels.job import NotebookJob
from nbflight.notebook.kernels.kernel import Kernel
from nbflight.notebook.kernels.supervisor import Supervisor
from nbflight.notebook.output.failures import RankError
from nbflight.notebook.output.printer import ASKED, abort_lines, shown_path, stuck_lines, stuck_ranks
from nbflight.notebook.screen import Screen
from nbflight.protocol import requests
from nbflight.protocol.checks import Check, Switch
from nbflight.protocol.states import RankState
from nbflight.rank.abort.report import explain_differences, explain_repairs
from nbflight.scan.discovery import find_job_or_offer
from nbflight.text.escaping import printable
from nbflight.text.phrases import rank_list
from nbflight.text.rank_lists import parse_numbers

# How long idle ranks get to exit in order. Jupyter gives a kernel that shuts down only a few seconds.
_PATIENCE_S = 15.0
_HASTE_S = 1.0


class Commands:
    def __init__(self, shell: Any, screen: Screen) -> None:
        self._shell = shell
        self._screen = screen
        self._job: NotebookJob | None = None
        self._options: object = None  # Those that the job was started with.

    def close(self, patience_s: float = _HASTE_S) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.stop(patience_s)

    def start(
        self,
        count: int | None,
        backend: str,
        gpus: str | None,
        stall_after: float | None,
        timeout: float | None,
    ) -> None:
        options = count, backend, gpus, stall_after, timeout
        if self._job is not None and self._job.running:
            self._screen.show(self._job.folder)
            advice = "`%flight stop` ends them and their variables"
            if options != self._options:
                raise FlightError(f"the ranks are already started, with other options; {advice}")
            print(f"The ranks are already started; {advice}.")
            return
        self.close()
        self._options = options
        placement = devices.place(count, backend, gpus)
        settings = Settings.from_environment()
        settings = replace(
            settings, on_timeout=notebook_policy(), stall_after=stall_after or settings.stall_after
        )
        job = NotebookJob(placement, settings, timeout)
        try:
            self._launch(job)
        except FlightError:
            if backend != "auto" or gpus is not None or not job.why_gpu_is_unusable:
                raise
            job = NotebookJob(placement.on_cpu(job.why_gpu_is_unusable), settings, timeout)
            self._launch(job)
        print(job.placement.describe())
        self._screen.show(job.folder)

    def _launch(self, job: NotebookJob) -> None:
        self._job = job
        try:
            with Supervisor(job) as supervisor:
                supervisor.launch(job.everyone)
        except BaseException:
            self.close()
            raise

    def stop(self) -> None:
        own = self._job
        folder = self._screen.current
        if own is None or (folder is not None and folder.id != own.folder.id):
            folder = folder or self._screen.job
            self._screen.deselect(folder)
            state = "goes on running" if folder.running else "has ended"
            print(f"Detached from job {folder.id}, which {state}.")
            if own is not None and own.running:
                self._screen.select(own.folder)
                print("Commands now go to this notebook's ranks.")
            return
        was_running = own.running
        self._screen.deselect(own.folder)
        self.close(_PATIENCE_S if was_running else _HASTE_S)
        print(f"Stopped {rank_list(own.everyone)}." if was_running else "The ranks had already ended.")

    def run_cell(self, options: str, code: str, cell: Cell) -> None:
        job = self._ranks()
        wanted = options.replace("--background", "").strip()
        ranks = sorted(self._numbers(wanted)) if wanted else job.everyone
        self._screen.select(job.folder)
        with Supervisor(job) as supervisor:
            self._prepare(supervisor, ranks)
            run = CellRun(supervisor, ranks, cell, self._shell)
            run.start(code)
            if wanted == options.strip():
                run.wait()
                return
        job.background = ranks, cell
        print(f"Cell {cell.number} is running in the background. `%flight wait` shows its output.")

    def wait(self) -> None:
        job = self._ranks()
        if job.background is None:
            print("No cell is running in the background.")
            return
        with Supervisor(job) as supervisor:
            self._wait_for_background(supervisor)

    def _wait_for_background(self, supervisor: Supervisor) -> None:
        background, supervisor.job.background = supervisor.job.background, None
        if background is not None:
            CellRun(supervisor, *background, self._shell).wait()

    def _prepare(self, supervisor: Supervisor, ranks: list[int]) -> None:
        """A cell that has ended in the background is reported first, so that its error is not lost."""
        job = supervisor.job
        if job.background is not None:
            # The monitor is asked, since reading from the kernels would bring the cell's output here.
            state = job.client.status(fresh=True)
            is_running = any(state["ranks"][rank]["state"] == RankState.RUNNING for rank in job.background[0])
            if is_running and state["epoch"] == job.epoch:
                raise FlightError(
                    f"cell {job.background[1].number} is still running in the background. "
                    "`%flight wait` waits for it, and `%flight abort` ends it"
                )
            self._wait_for_background(supervisor)
        recovery.prepare(supervisor, ranks)

    def inspect(self, expression: str, ranks: str | None, frame: int) -> None:
        from nbflight.view.variables import describe

        client = Client(self._screen.job)
        chosen = parse_numbers(ranks, client.overview()["job"]["world_size"]) if ranks else None
        print(describe(client.inspect(expression, chosen, frame), not expression))

    def debug_culprit(self, cell: Cell) -> bool:
        """Open the debugger on the rank to blame for the last error. False if that was not the ranks'."""
        job = self._job
        if (
            job is None
            or not job.running
            or not isinstance(getattr(sys, "last_value", None), RankError | Aborted | KeyboardInterrupt)
        ):
            return False
        state = job.client.status()
        blamed = [it["culprits"] for it in (*state["diagnosis"]["findings"], state["last_fault"]) if it]
        failed = [rank for rank in job.failed_ranks if job.kernels[rank].free]
        if not failed:
            return False
        rank = next((rank for culprits in blamed for rank in culprits if rank in failed), failed[0])
        self.run_cell(str(rank), "%debug", cell._replace(source="%%ranks\n%debug"))
        return True

    @property
    def free_kernel(self) -> Kernel | None:
        """A rank that can say now what its variables are."""
        kernels = self._job.kernels.values() if self._job and self._job.background is None else ()
        return next((kernel for kernel in kernels if kernel.free), None)

    def show(self) -> None:
        self._screen.show(self._screen.job)

    def attach(self, job: str | None) -> None:
        folder = find_job_or_offer(job)
        if not folder.running:
            raise FlightError(f"job {folder.id} has ended; `%flight replay {folder.path}` shows what it left")
        print(f"Attached to job {folder.id}. status, why, dump and abort now go to it.")
        self._screen.show(folder)

    def status(self) -> None:
        from nbflight.view import terminal

        terminal.show(terminal.status_view(Client(self._screen.job).status()))

    def why(self) -> None:
        client = Client(self._screen.job)
        state = client.status()
        fault = state["last_fault"]
        earlier = [f"{when_it_stood(state, fault)}:\n{fault['verdict']}"] if fault else []
        print(state["verdict"], *earlier, client.desync(), sep="\n\n")

    def dismiss(self) -> None:
        client = Client(self._screen.job)
        client.dismiss()
        print(client.status()["verdict"])

    def dump(self, words: list[str]) -> None:
        print(f"Dumped to {shown_path(Client(self._screen.job).dump(' '.join(words) or None))}")

    def replay(self, words: list[str]) -> None:
        from nbflight.formats.loading import load
        from nbflight.notebook.widget import replay_widget

        paths = [Path(word).expanduser() for word in words]
        if not all(path.exists() for path in paths):  # Then it is one path with spaces in it.
            paths = [Path(" ".join(words)).expanduser()]
        display(replay_widget(load(*paths)))

    def abort(self) -> None:
        folder = self._screen.job
        if self._job is not None and folder.id == self._job.folder.id:
            self._job.background = None
            with Supervisor(self._job) as supervisor:
                recovery.abort(supervisor)
            return
        abort = Client(folder).abort(ASKED)
        print("Aborted.", "\n".join(abort_lines(abort) + stuck_lines(stuck_ranks(abort))))

    def restart(self, words: list[str]) -> None:
        with Supervisor(self._ranks()) as supervisor:
            supervisor.job.background = None
            recovery.restart(supervisor, self._numbers(" ".join(words)))

    def repair(self, source: str) -> None:
        job = self._ranks()
        rank = self._one_rank(source)
        with Supervisor(job) as supervisor:
            self._prepare(supervisor, job.everyone)
            replies = supervisor.call(job.everyone, requests.REPAIR, rank)
            surveys = supervisor.call_all(requests.SURVEY, None)
        differences = explain_differences([survey["models"] for survey in surveys], NOTEBOOK_RANK)
        lines = explain_repairs(done for reply in replies for done in reply.result)
        if not lines:
            raise FlightError("nothing was copied: no variable holds a DDP model on all of its ranks")
        job.client.recovered(RecoveryReport(report=None, differences=differences, losses=[]))
        print("\n".join(lines + differences))

    def check(self, on: list[Check], off: list[Check]) -> None:
        from nbflight.notebook.output import checks

        job = self._ranks()
        with Supervisor(job) as supervisor:
            self._prepare(supervisor, job.everyone)
            if on or off:
                now = supervisor.call(job.everyone, requests.SWITCH_CHECKS, Switch(on=on, off=off))[0].result
                print(f"These value checks are on: {', '.join(now)}." if now else "No value check is on.")
                return
            answers = [reply.result for reply in supervisor.call(job.everyone, requests.CHECK, None)]
            states = [survey["models"] for survey in supervisor.call_all(requests.SURVEY, None)]
        copies = checks.copies_by_identity(answers)
        found = {key: text for key, each in copies.items() if (text := checks.difference(each, answers))}
        for state in states:  # Of those whose weights are equal, the optimizers may still differ.
            state["replicas"] = {key: each for key, each in state["replicas"].items() if key not in found}
        differences = [
            *found.values(),
            *explain_differences(states, NOTEBOOK_RANK),
            *checks.nonfinite(answers),
        ]
        job.client.recovered(RecoveryReport(report=None, differences=differences, losses=[]))
        equal = [each for key, each in copies.items() if key not in found]
        print("\n".join(map(printable, differences + checks.all_clear(equal, answers))))

    def push(self, words: list[str]) -> None:
        job = self._ranks()
        with Supervisor(job) as supervisor:
            self._prepare(supervisor, job.everyone)
            supervisor.call(job.everyone, requests.UNPACK, None, transfer.pack(self._shell, _names(words)))

    def pull(self, words: list[str], source: str | None) -> None:
        job = self._ranks()
        names = _names(words)
        ranks = job.everyone if source is None else [self._one_rank(source)]
        with Supervisor(job) as supervisor:
            self._prepare(supervisor, ranks)
            replies = supervisor.call(ranks, requests.PACK, names)
        pulled = [transfer.unpack(self._shell, reply.buffers) for reply in replies]
        lists = {name: [values[name] for values in pulled] for name in names}
        self._shell.push(lists if source is None else pulled[0])

    def _ranks(self) -> NotebookJob:
        if self._job is None:
            raise FlightError("there are no ranks yet; start some with `%flight start -n 2`")
        self._job.check_running()
        return self._job

    def _numbers(self, text: str) -> list[int]:
        return parse_numbers(text, len(self._ranks().everyone))

    def _one_rank(self, text: str) -> int:
        first, *others = self._numbers(text)
        if others:
            raise FlightError(f"--from takes one rank, not {text!r}")
        return first


def _names(words: list[str]) -> list[str]:
    names = " ".join(words).replace(",", " ").split()
    for name in names:
        if not name.isidentifier():
            raise FlightError(f"{name!r} is not the name of a variable; assign its value to one first")
    return names
