"""Writes the outlines of the files that a rank's stacks and branches are in to its ring."""

from __future__ import annotations

from nbflight.masking.outline import parse
from nbflight.rank import stacks
from nbflight.rank.recorder import Recorder
from nbflight.recording.control_flow import Statement
from nbflight.recording.user_code import is_outside_torch, is_user_file

_PER_ENTRY = 400
_MAX_FILES = 500


class Outlines:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._written: dict[tuple[str, str], set[int]] = {}  # The functions of each file and its name.

    def note_file(self, file: str) -> None:
        self._recorder.definitions.unoutlined.add((file, 0))

    def write_new(self) -> None:
        """All of a file of the user's, but of a library such as Trainer only the functions on a stack."""
        pending = self._recorder.definitions.unoutlined
        while pending:
            file, line = pending.pop()
            if not is_outside_torch(file) or stacks.is_own_file(file):
                continue
            if len(self._written) > _MAX_FILES:
                self._written.clear()
            written = self._written.setdefault((file, stacks.file_name(file)), set())
            if written and is_user_file(file):
                continue
            outline = parse(file).outline
            if not is_user_file(file):
                around = [it.line for it in outline if it.kind == "def" and it.line <= line <= it.end][-1:]
                outline = tuple(it for it in outline if _function_of(it) in around and it.kind != "assign")
            new = [each for each in outline if _function_of(each) not in written]
            written.update(map(_function_of, new))
            for start in range(0, len(new), _PER_ENTRY):
                rows: list[tuple[object, ...]] = [*new[start : start + _PER_ENTRY]]
                self._recorder.ring.log(
                    {"type": "outline", "file": stacks.file_name(file), "statements": rows}
                )


def _function_of(statement: Statement) -> int:
    return statement.line if statement.kind == "def" else statement.function
