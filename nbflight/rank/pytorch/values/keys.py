"""Notes under which key of a loop each collective is called, so that ranks can be compared."""

from __future__ import annotations

import re
import time
from types import FrameType

from nbflight.masking.words import HIDDEN
from nbflight.rank import stacks
from nbflight.rank.definitions import COLLECTIVES, Counted
from nbflight.rank.insight.loop_keys import keys_in
from nbflight.rank.insight.summaries import given_to_process
from nbflight.rank.pytorch.values.fingerprints import digest
from nbflight.rank.pytorch.values.history import History
from nbflight.recording.user_code import is_outside_torch
from nbflight.recording.values import Key, Line, Loop

_MAX_FRAMES = 24
_MAX_LOOPS = 256
_MAX_KEY = 80
_MIN_SECRET = 8
# Short words and numbers with separators between them, such as val/top5_acc or mAP@50. No token looks so.
_WORD = r"(?:[A-Za-z][a-z]{0,15}(?:[A-Z][a-z]{2,15}){0,3}|[a-z]?[A-Z]{1,6})\d{0,3}|\d{1,6}"
_NAME = re.compile(rf"[(']*(?:{_WORD})(?:[-_./@:, ']{{1,4}}(?:{_WORD}))*[)']*")


class Keys:
    def __init__(self, history: History) -> None:
        self._history = history
        self._latest: dict[object, tuple[Loop, object, int]] = {}  # Each loop with its last key and pass.
        self._texts: dict[object, tuple[str, str]] = {}

    def begin_cell(self) -> None:
        self._latest.clear()

    def note_collective(self, frame: FrameType, counted: Counted, op: str, passes: int, cell: int) -> None:
        for _, caller in zip(range(_MAX_FRAMES), stacks.outwards(frame), strict=False):
            code = caller.f_code
            if is_outside_torch(code.co_filename):
                for line, key in keys_in(caller):
                    place = code.co_filename, line, counted
                    loop, last_key, last_pass = self._latest.get(place) or (None, None, -1)
                    if loop is None:
                        loop = _loop(caller, line, frame, counted, op, cell)
                    if key != last_key or passes != last_pass:
                        seq = counted.seqs[COLLECTIVES] + 1
                        follows = passes == last_pass or not line
                        self._history.add_key(loop, Key(seq, time.time_ns(), *self._describe(key), follows))
                    self._latest[place] = loop, key, passes
            if stacks.is_cell(code) and code.co_name == "<module>":
                break

    def _describe(self, key: object) -> tuple[str, str]:
        if key not in self._texts:
            if len(self._texts) > _MAX_LOOPS * 16 or len(self._latest) > _MAX_LOOPS:
                self._texts.clear()
                self._latest.clear()
            text = str(key)
            is_given = len(text) >= _MIN_SECRET and text in given_to_process()
            is_name = len(text) <= _MAX_KEY and _NAME.fullmatch(text) and not is_given
            self._texts[key] = text if is_name else HIDDEN, digest(text)
        return self._texts[key]


def _loop(frame: FrameType, line: int, innermost: FrameType, counted: Counted, op: str, cell: int) -> Loop:
    own = stacks.user_line(innermost)
    place: Line = stacks.describe_line(frame.f_code, line) if line else own
    key = digest((counted.group._replace(timeout_s=0), cell, frame.f_code.co_name, line))
    return Loop(key, counted.group.ranks, cell, place, own, op, ())
