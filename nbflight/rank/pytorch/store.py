"""Waits on the job's store that an abort can end."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbflight.errors import Aborted
from nbflight.rank.session import Session


def wait_for_keys(session: Session, store: dist.Store, keys: list[str], timeout: timedelta) -> None:
    deadline = time.monotonic() + timeout.total_seconds()
    pause = 0.001
    while keys and not store.check(keys):
        abort = session.aborter.refusing
        if abort is not None and abort.was_cut.is_set():
            raise Aborted(abort.reason)
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Timed out after {timeout} waiting for the store's keys {keys}")
        time.sleep(pause)
        pause = min(pause * 2, 0.02)


class AbortableStore(dist.Store):
    """A store whose waits an abort can end. Gloo and NCCL wait in it for their peers' addresses."""

    def __init__(self, session: Session, inner: Any) -> None:
        super().__init__()
        self._session = session
        self.inner = inner
        self.set_timeout(inner.timeout)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        wait_for_keys(self._session, self.inner, keys, timeout or self.inner.timeout)

    def get(self, key: str) -> Any:
        self.wait([key])
        return self.inner.get(key)

    def set(self, key: str, value: Any) -> None:
        self.inner.set(key, value)

    def add(self, key: str, value: int) -> Any:
        return self.inner.add(key, value)

    def check(self, keys: list[str]) -> Any:
        return self.inner.check(keys)

    def compare_set(self, key: str, expected: Any, desired: Any) -> Any:
        return self.inner.compare_set(key, expected, desired)

    def delete_key(self, key: str) -> Any:
        return self.inner.delete_key(key)

    def num_keys(self) -> Any:
        return self.inner.num_keys()

    def clone(self) -> Any:
        return self.inner.clone()


class Barriers:
    """Barriers on the store that an abort can end. Ranks pass one before NCCL makes a communicator.

    Every recorded rank announces its arrival. A rank waits only if nbflight handles its errors, and only
    for peers that are known to be recorded. It would have waited for those in NCCL anyway.
    """

    def __init__(self, session: Session, store: dist.Store) -> None:
        self._session = session
        # torchrun's store outlives an attempt. Its own count leaves out restarts that other hosts caused.
        is_reused = "TORCHELASTIC_RUN_ID" in os.environ and not session.role.follows_notebook
        visit = store.add(f"nbflight/visits/{session.rank}", 1) if is_reused else 0
        self._store = dist.PrefixStore(f"nbflight/barriers/{visit}/{session.generation}", store)

    def announce(self) -> None:
        self._store.set(f"recorded/{self._session.rank}", "")

    def wait(
        self, name: str, ranks: Iterable[int], timeout: timedelta, everyone: bool = False, value: str = ""
    ) -> None:
        session = self._session
        prefix = f"barrier/{session.epoch}/{name}/"
        self._store.set(f"{prefix}{session.rank}", value)
        if session.role.handles_errors or everyone:
            expected = [rank for rank in ranks if everyone or self._store.check([f"recorded/{rank}"])]
            wait_for_keys(session, self._store, [f"{prefix}{rank}" for rank in expected], timeout)

    def value_of(self, name: str, rank: int) -> str:
        """The value that ``rank`` passed to ``wait``, or "" if it has not arrived."""
        key = f"barrier/{self._session.epoch}/{name}/{rank}"
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def store_for(self, group_name: str) -> dist.Store:
        """An unused part of the store, for a group that is being rebuilt."""
        return dist.PrefixStore(f"rebuilt/{self._session.epoch}/{group_name}", self._store)
