"""What counts as progress, in a program that is looked at on each ``yield``."""

from nbflight.rank.watchdog.motion import Motion


def saves_after_polling():
    yield  # The phase begins.
    turns = 0
    while turns < 2 or (yield):
        yield  # It sleeps here, and is seldom seen on the line above.
        turns += 1
    yield


def test_the_start_of_a_polling_loop_is_no_progress_and_the_line_after_the_loop_is():
    motion, program = Motion(), saves_after_polling()
    motion._has_moved_data = lambda: False  # The test runner's own threads read and write.
    moved = []
    for _ in program:
        motion.observe([program.gi_frame], "one phase")
        moved.append(motion.moved_ns > 0)
    assert moved == [False, False, False, False, True]
