"""Reads Python's tracebacks and the stacks of failed collectives. Ranks print them all at once."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field

from nbflight.formats.logs.facts import Error, Facts, add
from nbflight.masking.source import mask_source
from nbflight.recording.model import NONE, Frame

_MAX_FRAMES = 100
_MAX_TEXT = 1000
_MAX_OPEN = 4096
_RANK = re.compile(r"\[rank(\d{1,7})\]: ?")
_LABEL = re.compile(r"\s*\d+: |\[[\w/.-]+\]:?|")  # srun's, torchrun's with --tee, or a pod's.
_START = "Traceback (most recent call last):"
_FRAME = re.compile(r'  File "([^"]{1,1000})", line (\d{1,9}), in (\S{1,200})')
_EXCEPTION = re.compile(r"(?:[A-Za-z_][\w<>]{0,60}\.){0,12}(_?[A-Z]\w{0,80})(?:: (.*)|:?$)")
_SPAWNED = re.compile(r"-- Process (\d{1,7}) terminated with the following error")
_CUDA_ERROR = re.compile(r"watchdog thread terminated with exception: CUDA error: (.*)")
_FAILED_COLLECTIVE = re.compile(r"Stack trace of the (failed|timedout) collective( operation)?: ?")
_RECORDED_FRAME = re.compile(r"#\d+ (\S{1,200}) from (.{1,1000}):(\d{1,9})\s*$")
# These come from a launcher, and only say that a rank has ended.
_OF_LAUNCHERS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "CalledProcessError")


@dataclass
class _Traceback:
    rank: int
    margin: int = 0  # The length of what stands before each line, such as a timestamp.
    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=_MAX_FRAMES))


class StackReader:
    def __init__(self, rank_of_file: int) -> None:
        self._rank_of_file = rank_of_file
        self._open: dict[int | str, _Traceback] = {}  # By rank, or else by the lines' label.
        self._spawned = NONE
        self._collective: tuple[int, list[Frame]] | None = None

    def read(self, facts: Facts, line: str) -> None:
        prefix = _RANK.search(line)
        rank = int(prefix[1]) if prefix else NONE
        text = line[prefix.end() :] if prefix else line
        if self._read_collective(facts, rank, text):
            return
        if prefix and (fatal := _CUDA_ERROR.search(text)):
            self._note(facts, rank, Error("CUDA error", fatal[1][:_MAX_TEXT], ()))
        key = rank if prefix else label[0] if (label := _LABEL.match(line)) else ""
        if spawned := _SPAWNED.search(text):
            self._spawned = int(spawned[1])
        if _START in text and len(self._open) < _MAX_OPEN:
            self._open[key] = _Traceback(rank if prefix else self._spawned)
        elif prefix and key not in self._open and _FRAME.search(text):  # An excerpt may begin anywhere.
            self._open[key] = _Traceback(rank)
        if key in self._open:
            self._continue(facts, key, text)

    def _continue(self, facts: Facts, key: int | str, text: str) -> None:
        traceback = self._open[key]
        if frame := _FRAME.search(text):
            traceback.margin = frame.start()
            traceback.frames.appendleft(Frame(frame[1], int(frame[2]), frame[3]))
            return
        own = text[traceback.margin :]
        if own.startswith("    ") and traceback.frames and not traceback.frames[0].source:
            source = "".join(mask_source(own.strip()[:_MAX_TEXT]))
            traceback.frames[0] = traceback.frames[0]._replace(source=source)
        elif traceback.frames and (raised := _EXCEPTION.match(own)):
            del self._open[key]
            self._note(
                facts,
                traceback.rank,
                Error(raised[1], (raised[2] or "")[:_MAX_TEXT], tuple(traceback.frames)),
            )

    def _note(self, facts: Facts, rank: int, error: Error) -> None:
        if rank == NONE and (
            error.error_type in _OF_LAUNCHERS or "/distributed/elastic/" in error.stack[0].file
        ):
            return
        self._spawned = NONE
        if rank != NONE:
            errors = facts.of(rank).errors
            del errors[1:]  # Of a chain of exceptions, the first and the last are kept.
            add(errors, error)
        else:  # It may have been caught and only printed.
            add(facts.nameless_errors, error._replace(printed_by=self._rank_of_file))

    def _read_collective(self, facts: Facts, rank: int, text: str) -> bool:
        if self._collective and (frame := _RECORDED_FRAME.search(text)):
            if len(self._collective[1]) < _MAX_FRAMES:
                self._collective[1].append(Frame(frame[2], int(frame[3]), frame[1]))
            return True
        self.finish(facts)
        if _FAILED_COLLECTIVE.search(text) and max(rank, self._rank_of_file) != NONE:
            self._collective = rank if rank != NONE else self._rank_of_file, []
        return self._collective is not None

    def finish(self, facts: Facts) -> None:
        if self._collective and self._collective[1]:
            add(facts.of(self._collective[0]).stacks, tuple(self._collective[1]))
        self._collective = None
