"""Processes that are measured in turn, so that drift in the machine's speed meets all of them alike."""

import multiprocessing


def take_turns(serve, arguments, count):
    """``serve(pipe, *each)`` answers each true message with a result. Returns a list of them for each turn."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for each in arguments:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, *each)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
        ours.send(True)  # They all warm up at once.
    for pipe in pipes:
        pipe.recv()
    turns = [[ask(pipe) for pipe in pipes] for _ in range(count)]
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(False)
        process.join()
    return turns


def ask(pipe):
    pipe.send(True)
    return pipe.recv()
