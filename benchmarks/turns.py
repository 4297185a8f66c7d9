"""Processes that take turns at a measurement, so that a change in the machine's speed meets them all."""

import math
import multiprocessing
import statistics
import time
from contextlib import contextmanager

_CONTEXT = multiprocessing.get_context("spawn")


@contextmanager
def serving(serve, arguments, at_once=False):
    """``serve(pipe, *each)`` answers each message until None. Yields a function that asks each of them."""
    pipes, processes = [], []
    for each in arguments:
        ours, theirs = _CONTEXT.Pipe()
        processes.append(_CONTEXT.Process(target=serve, args=(theirs, *each), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)

    def ask(message=True):
        answers = []
        for together in [pipes] if at_once else [[pipe] for pipe in pipes]:
            for pipe in together:
                pipe.send(message)
            answers += [pipe.recv() for pipe in together]
        return answers

    yield ask
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()
        assert process.exitcode == 0


class Baton:
    """Of two processes, only the one that holds it runs. Each counts the ``seconds`` for which it has."""

    def __init__(self, ours, theirs):
        self._ours, self._theirs = ours, theirs
        self.seconds = self._since = 0.0

    @classmethod
    def pair(cls):
        first, second = _CONTEXT.Semaphore(1), _CONTEXT.Semaphore(0)
        return cls(first, second), cls(second, first)

    def __enter__(self):
        self._take()
        self.pass_on()  # It comes back once the other is ready too.
        self.seconds = 0.0

    def __exit__(self, *_):
        self._give()

    def pass_on(self):
        """Wait for its return. Both processes must do so equally often."""
        self._give()
        self._take()

    def _take(self):
        self._ours.acquire()
        self._since = time.perf_counter()

    def _give(self):
        self.seconds += time.perf_counter() - self._since
        self._theirs.release()


def median_of(ratios):
    """With its 95% confidence interval, which assumes nothing about their distribution."""
    ratios = sorted(ratios)
    outside = max(math.floor((len(ratios) - 1.96 * math.sqrt(len(ratios))) / 2) - 1, 0)
    return f"{statistics.median(ratios):.4f}x ({ratios[outside]:.4f} to {ratios[-1 - outside]:.4f})"
