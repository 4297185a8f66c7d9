"""Processes that take turns at a measurement, so that a change in the machine's speed meets them all."""

import multiprocessing
from contextlib import contextmanager


@contextmanager
def serving(serve, arguments):
    """``serve(pipe, *each)`` answers each message until None. Yields a function that asks each in turn."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for each in arguments:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, *each), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    yield lambda message=True: [pipe.send(message) or pipe.recv() for pipe in pipes]
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()
        assert process.exitcode == 0
