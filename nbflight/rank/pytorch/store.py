"""Waits on the job's store that an abort can end."""

from __future__ import annotations

import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbflight.errors import Aborted
from nbflight.rank.session import Session


def wait_for_keys(session: Session, store: Any, keys: list[str], timeout: timedelta) -> None:
    deadline, pause = time.monotonic() + timeout.total_seconds(), 0.001
    while keys and not store.check(keys):
        abort = session.aborter.refusing
        if abort is not None and abort.was_cut.is_set():
            raise Aborted(abort.reason)
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Timed out after {timeout} waiting for the store's keys {keys}")
        time.sleep(pause)
        pause = min(pause * 2, 0.02)


class AbortableStore(dist.Store):
    """Gloo and NCCL wait for their peers' addresses in a call that nothing else can end."""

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


class Meetings:
    """NCCL cannot be freed while it makes a communicator, so ranks first meet where they can be.

    Every recorded rank says when it arrives. Only those whose waits nbflight has taken over wait, and
    only for ranks that are known to be recorded: they would have waited for them in NCCL anyway.
    """

    def __init__(self, session: Session, store: Any) -> None:
        self._session = session
        self._store = dist.PrefixStore(f"nbflight/{session.attempt}/{session.generation}", store)

    def announce(self) -> None:
        self._store.set(f"recorded/{self._session.rank}", "")

    def meet(
        self, purpose: str, ranks: Iterable[int], timeout: timedelta, everyone: bool = False, word: str = ""
    ) -> None:
        session = self._session
        prefix = f"met/{session.epoch}/{purpose}/"
        self._store.set(f"{prefix}{session.rank}", word)
        if session.role.handles_errors or everyone:
            expected = [rank for rank in ranks if everyone or self._store.check([f"recorded/{rank}"])]
            wait_for_keys(session, self._store, [f"{prefix}{rank}" for rank in expected], timeout)

    def word_of(self, purpose: str, rank: int) -> str:
        """What that rank brought to the meeting, if it has come."""
        key = f"met/{self._session.epoch}/{purpose}/{rank}"
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def store_for(self, group_name: str) -> Any:
        """An unused part of the store, for a group that is being rebuilt."""
        return dist.PrefixStore(f"rebuilt/{self._session.epoch}/{group_name}", self._store)
