"""What ``nbflight exec`` and the ranks under it tell each other.

Ranks import this, so it needs neither NumPy nor ZeroMQ.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

VARIABLE = "NBFLIGHT_EXEC"
_JOINED = "joined-"


class Wrapper(NamedTuple):
    mailbox: str  # The folder in which it hears of jobs. Ranks on other hosts do not find it.
    directory: str  # Where it was started.
    abort_after: float | None

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self)}

    @classmethod
    def from_environment(cls) -> Wrapper | None:
        return cls(*json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def note_job(self, job_id: str) -> None:
        with suppress(OSError):
            Path(self.mailbox, _JOINED + job_id).touch()

    def take_job_ids(self) -> list[str]:
        """The jobs that a rank has joined since the last call, oldest first."""
        notes = sorted(Path(self.mailbox).glob(f"{_JOINED}*"), key=lambda note: note.stat().st_mtime_ns)
        for note in notes:
            note.unlink()
        return [note.name.removeprefix(_JOINED) for note in notes]
