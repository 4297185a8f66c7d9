"""Notes which code has asked for NCCL's raw communicator. After an abort that code holds a dead one."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from nbflight.rank import stacks
from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Patches

_MAX_PLACES = 5


class RawCommunicators:
    def __init__(self) -> None:
        self._places: dict[str, None] = {}
        self._patches = Patches()
        self._patches.install({Patch.RAW_COMMUNICATOR: self._noting})

    def close(self) -> None:
        self._patches.undo()

    def take_places(self) -> list[str]:
        places = list(self._places)
        self._places = {}
        return places

    def _noting(self, original: Any) -> Any:
        is_property = isinstance(original, property)

        def get(backend: Any) -> Any:
            caller = next(each for each in stacks.outwards(sys._getframe()) if not stacks.is_own(each.f_code))
            if len(self._places) < _MAX_PLACES:
                ((file, line, *_),) = stacks.describe_frames([caller])
                self._places[f"{Path(file).name}:{line}"] = None
            return original.__get__(backend) if is_property else original(backend)

        return property(get) if is_property else get
