"""Takes dumps. Each is a copy made under the lock and written outside it, so dumps can overlap."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

from nbflight.diagnosis.findings import faults
from nbflight.errors import FlightError
from nbflight.formats import nbflight_file
from nbflight.job import dump_writers
from nbflight.job.messages import DumpLabel, DumpRecord
from nbflight.job.py_spy import find_py_spy
from nbflight.monitor.journal import next_number
from nbflight.monitor.local.probes import NativeStack
from nbflight.monitor.tracker import JobTracker
from nbflight.protocol.states import RankState
from nbflight.recording.collector.tables import to_stack
from nbflight.recording.model import Mark, Rank, Recording
from nbflight.text.phrases import rank_list

KEPT_FAULT_DUMPS = 20  # A job that is suspected at every checkpoint must not fill the disk.
_RECURRING = ("fault", "signal", "unreachable")
_MAX_SAMPLED = 4


class Dumper:
    def __init__(self, tracker: JobTracker) -> None:
        self._tracker = tracker
        self._journal = tracker.journal
        self._settings = tracker.folder.settings
        self._number = next_number(self._journal.dumps) - 1
        self._unfinished: set[Future[str]] = set()

    def start(
        self, label: DumpLabel, reason: str, path: Path | None = None, native: bool = False
    ) -> Future[str]:
        """Dump the job as it is now. ``label`` goes into the file's name; ``native`` adds py-spy's stacks.

        Any failure goes into the future, so that an abort goes on without its dump.
        """
        future: Future[str] = Future()
        with self._tracker.changed:
            try:
                recording = self._copy(reason)
                sampled = self._request_native_stacks(recording) if native else []
            except Exception as error:
                self._fail(future, error)
                return future
            self._unfinished.add(future)
        arguments = future, recording, label, path, sampled
        threading.Thread(target=self._finish, args=arguments, daemon=True).start()
        return future

    def _copy(self, reason: str) -> Recording:
        tracker = self._tracker
        recording = tracker.collector.recording(time.time_ns())
        recording.job.reason = reason
        mark = Mark(recording.job.taken_ns, "dump", reason)
        recording.marks.append(mark)
        tracker.mark(mark)
        for remote in tracker.remotes.values():
            if remote.unreachable and not all(process.over for process in tracker.processes()):
                recording.job.notes.append(
                    f"Host {remote.name} could not be reached: its ranks are as last heard."
                )
        return recording

    def _fail(self, future: Future[str], error: Exception) -> None:
        problem = FlightError(f"the dump was not written: {error}")
        self._journal.say(f"Warning: {problem}. The job's rings are intact.")
        future.set_exception(problem)

    def catch_up(self) -> None:
        """Wait until every host has been heard from afresh, or the deadline has come."""
        tracker = self._tracker
        with tracker.changed:
            # A relay's next batch may have been read already; the one after it has not.
            wanted = [(remote, remote.batches + 2) for remote in tracker.remotes.values()]
            self._until(
                lambda: all(remote.unreachable or remote.batches >= count for remote, count in wanted)
            )
            tracker.refresh()

    def settle(self, extra_s: float = 0) -> None:
        """Give unfinished dumps, and then the users' dump writers, a deadline each."""
        wait(self._unfinished.copy(), 2 * self._settings.dump_deadline + extra_s)
        if self._journal.dumps:
            dump_writers.wait_for(
                self._tracker.folder, self._journal.dumps[-1]["n"], self._settings.dump_deadline
            )

    def _until(self, condition: Callable[[], bool]) -> None:
        self._tracker.changed.wait_for(condition, self._settings.dump_deadline)

    def _request_native_stacks(self, recording: Recording) -> list[int]:
        """py-spy is slow and pauses a process, so it reads only a few ranks that are stuck unexplained."""
        tracker = self._tracker
        suspicions = [finding for finding in faults(tracker.diagnosis) if not finding.proven]
        ranks = [rank for finding in suspicions for rank in finding.culprits or finding.waiting[:1]]
        ranks = [rank for rank in dict.fromkeys(ranks) if _can_sample(recording.ranks[rank])][:_MAX_SAMPLED]
        if not ranks or not find_py_spy():
            return []
        tracker.native.clear()
        tracker.host_orders.sample += 1
        tracker.host_orders.sample_ranks = ranks
        tracker.send_orders()
        return ranks

    def _add_native_stacks(self, recording: Recording, ranks: list[int]) -> None:
        tracker = self._tracker
        missing = dict[str, list[int]]()
        with tracker.changed:
            request = tracker.host_orders.sample
            hosts = [tracker.here, *tracker.remotes.values()]
            self._until(lambda: all(host.unreachable or host.sampled >= request for host in hosts))
            for rank in ranks:
                late = NativeStack(rank, [], "it did not come before the dump's deadline")
                _, frames, why = tracker.native.get(rank, late)
                recording.ranks[rank].native_stack = tracker.collector.events.with_cells(to_stack(frames))
                if why:
                    missing.setdefault(why, []).append(rank)
        recording.job.notes += [
            f"No native stack of {rank_list(left)}: {why}." for why, left in missing.items()
        ]

    def _finish(
        self,
        future: Future[str],
        recording: Recording,
        label: DumpLabel,
        path: Path | None,
        sampled: list[int],
    ) -> None:
        try:
            if sampled:
                self._add_native_stacks(recording, sampled)
            future.set_result(self._write(recording, label, path))
        except Exception as error:
            self._fail(future, error)
        finally:
            self._unfinished.discard(future)

    def _write(self, recording: Recording, label: DumpLabel, path: Path | None) -> str:
        if path is None or path.is_dir():
            path = self._new_path(path, label)
        nbflight_file.write(recording, path)
        with self._tracker.changed:
            dumps = self._journal.dumps
            job = recording.job
            dumps.append(
                DumpRecord(
                    n=next_number(dumps), path=str(path), reason=job.reason, label=label, attempt=job.attempt
                )
            )
            # The first may be the one that matters, so it stays.
            alike = [dump for dump in dumps if dump["label"] == label and label in _RECURRING]
            surplus = alike[1 : 1 - KEPT_FAULT_DUMPS]
            dumps[:] = [dump for dump in dumps if dump not in surplus]
            self._journal.save()
            if label != "end":
                self._journal.echo(f"Dumped to {path}")
        for dump in surplus:
            with suppress(OSError):
                Path(dump["path"]).unlink()
        return str(path)

    def _new_path(self, directory: Path | None, label: DumpLabel) -> Path:
        folder = self._tracker.folder
        while True:
            with self._tracker.changed:
                self._number += 1
                name = f"{folder.id}-{self._number:03}-{label}{nbflight_file.SUFFIX}"
            path = directory / name if directory else folder.dump_path(name)
            if not path.exists():
                return path


def _can_sample(rank: Rank) -> bool:
    # A pause would put off the GIL holder's Python stack, which matters more.
    return not rank.ended and (
        rank.state is RankState.RUNNING or (rank.state is RankState.GIL and bool(rank.stack))
    )
