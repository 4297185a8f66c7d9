import gc
import threading
from operator import methodcaller

from nbflight.rank.watchdog.gc_pause import GcPause


def beats(pause, count, stalled=True):
    """Whether collection is on after each beat, while the main thread stays in one call."""
    seen, may_begin, done = [], threading.Lock(), threading.Lock()

    def heartbeat():
        may_begin.acquire()
        for _ in range(count):
            pause.update(stalled, is_rescuing=False)
            seen.append(gc.isenabled())
        done.release()

    may_begin.acquire()
    done.acquire()
    threading.Thread(target=heartbeat).start()
    list(map(methodcaller("__call__"), [may_begin.release, done.acquire]))  # Both within one bytecode.
    return seen


def test_collection_pauses_only_while_the_gpu_and_the_main_thread_both_stand_still():
    pause = GcPause()
    assert beats(pause, 3) == [True, False, False]
    assert beats(pause, 2, stalled=False) == [True, True]


def test_a_program_that_has_switched_collection_off_keeps_it_off():
    pause = GcPause()
    gc.disable()
    try:
        pause.update(gpu_is_stalled=False, is_rescuing=True)
        pause.end()
        assert not gc.isenabled()
    finally:
        gc.enable()
