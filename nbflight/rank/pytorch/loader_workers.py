"""Finds the line at which a DataLoader's worker is stuck. The worker writes it to the job's folder."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from nbflight.protocol.messages import StackRows
from nbflight.rank import stacks

_LOOK_EVERY_S = 0.5
_WORKER_MODULE = "torch.utils.data._utils.worker"


class WatchedWorker:
    """Stands in for the function that a worker runs. It can be pickled, for workers that are not forked."""

    def __init__(self, folder: Path, original: Callable[..., None] | None = None) -> None:
        self._folder = folder
        self._original = original

    def __reduce__(self) -> tuple[object, ...]:
        return WatchedWorker, (self._folder,)

    def __call__(self, *arguments: Any, **options: Any) -> None:
        threading.Thread(target=self._watch, name="nbflight-worker", daemon=True).start()
        own = vars(import_module(_WORKER_MODULE))["_worker_loop"]
        run = self._original or getattr(own, "_original", None) or own
        try:
            run(*arguments, **options)
        finally:
            with suppress(OSError):
                _report(self._folder, os.getpid()).unlink()

    def _watch(self) -> None:
        path = _report(self._folder, os.getpid())
        before = written = None
        while True:
            time.sleep(_LOOK_EVERY_S)
            frames = list(stacks.outwards(stacks.main_frame()))
            # The frames outside are the parent's, from before the fork.
            names = [frame.f_code.co_name for frame in frames]
            frames = frames[: names.index("_worker_loop")] if "_worker_loop" in names else []
            is_fetching = any(frame.f_code.co_name in ("fetch", "create_fetcher") for frame in frames)
            is_working = is_fetching or any(stacks.is_users(frame.f_code) for frame in frames)
            place = [(id(frame), frame.f_lasti) for frame in frames] if is_working else None
            stuck = place if place == before else None
            with suppress(OSError):
                if stuck and stuck != written:
                    path.write_text(json.dumps(stacks.describe_frames(frames)), encoding="utf-8")
                elif written and not stuck:
                    path.unlink()
            before = place
            written = stuck
            del frames


def stuck_worker(folder: Path) -> StackRows:
    """The stack of a worker of this process that is stuck, if the main thread is waiting for a batch."""
    frames = stacks.outwards(stacks.main_frame())
    if not any(frame.f_code.co_name == "_get_data" for frame in frames):
        return []
    for child in psutil.Process().children(recursive=True):
        with suppress(OSError, ValueError):
            return [
                (file, line, name, source)
                for file, line, name, source in json.loads(_report(folder, child.pid).read_bytes())
            ]
    return []


def _report(folder: Path, pid: int) -> Path:
    return folder / f"worker-{pid}.json"
