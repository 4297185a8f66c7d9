"""Runs the gallery's programs one after another on one notebook's ranks."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import nbflight
from tests.gallery.programs import differences
from tests.support.kernel import Notebook

START = "%flight start -n 4"
_PATIENCE_S, _SETTLED_S = 120, 20  # These only end a run that has failed.
_CHECK = (
    "%%ranks\nalive = torch.ones(1, device=device)\ndist.all_reduce(alive)\nassert alive.item() == world_size"
)


class Stage:
    def __init__(self, folder, backend, stall_after):
        self.folder, self.backend, self.stall_after = Path(folder), backend, stall_after
        self.notebook = None
        self.usable = False

    def close(self):
        if self.notebook:
            self.notebook.close()
        self.notebook = None

    def begin(self, program):
        """Ranks are started anew only if the program before did not leave them in working order."""
        if not self.usable:
            self.close()
            # A mismatch must stand, so that its verdict and its dump can be compared.
            settings = {"NBFLIGHT_STALL_AFTER": str(self.stall_after), "NBFLIGHT_ON_FAULT": "report"}
            self.notebook = Notebook(self.folder, **settings)
            self.notebook.run(f"{START} --backend {self.backend}")
        self.usable = False
        return Run(self, program)


class Run:
    def __init__(self, stage, program):
        self.stage, self.program = stage, program
        self.monitor = stage.notebook.monitor()
        self.began_ns = time.time_ns()
        self.cells = [stage.notebook.begin(cell) for cell in program.cells]
        self.history = []  # Each verdict's findings, as kind, culprits and proven.
        self.status = self.monitor.status()
        self.verdict_ns = 0

    @property
    def done(self):
        return self.cells[-1].done

    def look(self):
        self.status = self.monitor.status()
        found = [
            (each["kind"], each["culprits"], each["proven"]) for each in self.status["diagnosis"]["findings"]
        ]
        if self.history[-1:] != [found]:
            self.history.append(found)

    def wait_for_verdict(self):
        """Returns what is still wrong with the verdict once it is right, or has stopped changing."""
        started = changed = time.monotonic()
        while True:
            done, count = self.done, len(self.history)
            self.look()
            self.verdict_ns, now = time.time_ns(), time.monotonic()
            problems = differences(self.program, self.status)
            if not problems and (done or self.program.is_fault):
                return []
            if len(self.history) > count or not (done or self.history[-1]):
                changed = now
            if now > min(started + _PATIENCE_S, changed + _SETTLED_S):
                return problems or ["the cell does not end"]
            time.sleep(0.02)

    def dump(self, folder=None):
        path = (
            Path(folder or self.stage.folder).resolve() / f"{self.stage.backend}-{self.program.name}.nbflight"
        )
        return nbflight.load(self.monitor.dump(str(path)))

    def finish(self):
        """End the program as its lesson says, and check that the ranks work afterwards."""
        ends = self.program.ends
        if ends == "continue":
            with suppress(ProcessLookupError):
                os.kill(self.status["ranks"][self.program.culprits[0]]["pid"], signal.SIGCONT)
        if ends == "never":
            return
        if ends == "abort":
            self.monitor.abort()
        for cell in self.cells:
            cell.wait(60)
            assert ends == "abort" or cell.reply["status"] == "ok", self.report()
        check = self.stage.notebook.begin(_CHECK).wait(60)
        assert check.reply["status"] == "ok", (
            f"the next cell fails:\n{check.text}\n{check.error}\n{self.report()}"
        )
        self.monitor.dismiss()
        self.stage.usable = True

    def report(self):
        ranks = [f"  {rank}" for rank in self.status["ranks"]]
        cells = [f"{cell.text}\n{cell.error}" for cell in self.cells]
        return "\n".join(
            [
                f"Verdict:\n{self.status['verdict']}",
                f"Verdicts so far: {self.history}",
                f"Diagnosis: {self.status['diagnosis']}",
                f"Abort: {self.status['abort']}\nRanks:",
                *ranks,
                "The cell shows:",
                *cells,
            ]
        )
