"""How a cell has ended on each rank, with the tracebacks of ranks that failed alike folded into one."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbflight.job.processes import describe_end
from nbflight.notebook.kernels.kernel import Kernel
from nbflight.notebook.kernels.messages import Reply
from nbflight.notebook.output.failures import last_line
from nbflight.notebook.output.page import label
from nbflight.notebook.output.printer import by_text
from nbflight.text.phrases import rank_list, sentence

_QUIET_AT_FIRST = ("KeyboardInterrupt", "Aborted")  # If an abort follows, its one error says it all.


class Outcomes:
    def __init__(self, kernels: list[Kernel]) -> None:
        self._kernels = kernels
        self._requests = {kernel.rank: kernel.request for kernel in kernels}
        self._shown: set[int] = set()

    @property
    def failed(self) -> bool:
        return bool(self._errors() or self._deaths())

    @property
    def failed_ranks(self) -> list[int]:
        return list(self._errors())

    def first_payloads(self) -> list[dict[str, object]]:
        reply = next(iter(self._requests.values())).reply
        return reply.get("payload", []) if reply else []

    @property
    def unshown(self) -> bool:
        return bool(self._unshown(early=True))

    @property
    def only_interrupted(self) -> bool:
        return not self._deaths() and all(
            error["ename"] == "KeyboardInterrupt" for error in self._errors().values()
        )

    @property
    def raised_alike(self) -> bool:
        """True if every rank raised at the same line."""
        errors = self._errors()
        return (
            len(errors) == len(self._kernels)
            and len({tuple(each["traceback"][:-1]) for each in errors.values()}) == 1
        )

    def undefined_names(self) -> set[str]:
        messages = [error["evalue"] for error in self._errors().values() if error["ename"] == "NameError"]
        return set(re.findall(r"name '(\w+)' is not defined", "\n".join(messages)))

    def summary(self) -> str:
        errors = {
            rank: f"raised {last_line(error['ename'], error['evalue'])}"
            for rank, error in self._errors().items()
        }
        return " ".join(
            sentence(f"{ranks} {what}")
            for some in (self._deaths(), errors)
            for what, ranks in by_text(some).items()
        )

    def take_tracebacks(self, early: bool) -> list[str]:
        """The tracebacks that have not been shown yet. ``early`` is while other ranks still run."""
        errors = self._unshown(early)
        alike: dict[tuple[str, ...], dict[int, str]] = {}
        for rank, error in errors.items():
            *frames, last = error["traceback"] or [last_line(error["ename"], error["evalue"])]
            alike.setdefault(tuple(frames), {})[rank] = last
        lines = [line for frames, endings in alike.items() for line in _traceback(frames, endings)]
        self._shown.update(errors)
        if lines and not early:
            lines += [sentence(f"{ranks} {what}") for what, ranks in by_text(self._deaths()).items()]
        return lines

    def survived(self) -> Iterator[tuple[int, list[str]]]:
        """Tracebacks that were shown and did not end the cell, such as that of a broken ``__repr__``."""
        for rank, request in self._requests.items():
            if request.reply is not None:
                fatal = request.reply.get("traceback")
                yield from ((rank, lines) for lines in request.tracebacks if lines != fatal)

    def _errors(self) -> dict[int, Reply]:
        return {
            rank: request.reply
            for rank, request in self._requests.items()
            if request.reply is not None and request.failed and request.done
        }

    def _deaths(self) -> dict[int, str]:
        ended = {kernel.rank: kernel.returncode for kernel in self._kernels}
        return {rank: f"died ({describe_end(code)})" for rank, code in ended.items() if code is not None}

    def _unshown(self, early: bool) -> dict[int, Reply]:
        return {
            rank: error
            for rank, error in self._errors().items()
            if rank not in self._shown and not (early and error["ename"] in _QUIET_AT_FIRST)
        }


def _traceback(frames: tuple[str, ...], endings: dict[int, str]) -> list[str]:
    distinct = by_text(endings)
    last = (
        list(distinct)
        if len(distinct) == 1
        else [f"{label(ranks)} {text}" for text, ranks in distinct.items()]
    )
    return [label(rank_list(endings)), *frames, *last]
