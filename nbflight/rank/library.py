"""What a collective library does for the rank that uses it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from types import FrameType

from nbflight.protocol.inspection import RankValue
from nbflight.protocol.messages import StackRows
from nbflight.protocol.recovery import RankReport


class Library:
    """Each step has nothing to do by default."""

    def poll(self) -> None:
        """Every round of the watchdog."""

    def check(self) -> None:
        """About once a second, in the watchdog: look for errors."""

    def note_memory(self) -> None:
        """In the main thread. An allocator's lock may be held by a call that waits for a stuck GPU."""

    def begin_cell(self) -> None:
        """In the main thread."""

    def note_interruption(self, frame: FrameType | None) -> None:
        """An abort or an interrupt is about to raise in this frame of the main thread."""

    def must_finish(self, frame: FrameType | None) -> bool:
        """Whether an abort must let the main thread run on from this frame."""
        return False

    def rescue(self) -> None:
        """In the abort's thread, while the streams are still stuck."""

    def cut(self) -> None:
        """In the abort's thread: free whatever waits."""

    def restore(self, written: list[int]) -> None:
        """In the main thread, once the GPU is idle and before it raises."""

    def recover(self) -> RankReport | None:
        """After the cell that an abort ended: prepare to go on, and return this rank's report."""
        return None

    def stuck_worker(self) -> StackRows:
        """The stack of a stuck process from which the main thread is waiting for data."""
        return []

    def inspecting(self) -> AbstractContextManager[object]:
        """Within it, this thread issues no collective and waits for no GPU."""
        return nullcontext()

    def describe_tensor(self, value: object, is_brief: bool) -> RankValue | None:
        """None if it is not one of this library's tensors. ``is_brief`` spares large ones."""
        return None

    def drain(self) -> None:
        """The program has ended in order: wait for what the library itself would wait for at exit."""

    def close(self) -> None:
        """The session is ending."""
