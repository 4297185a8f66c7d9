import sys
import weakref

from nbflight.rank.insight.frame_variables import variables


class Tensor:
    pass


def test_reading_a_frame_keeps_none_of_its_values_alive():
    def step():
        batch = Tensor()
        alive = weakref.ref(batch)
        was_read = variables(sys._getframe())["batch"] is alive()
        del batch
        return was_read, alive()

    assert step() == (True, None)


def test_a_frames_own_locals_stay_as_it_took_them():
    def build(size):
        arguments = locals()
        later = 1
        variables(sys._getframe())
        return arguments, later

    assert build(3)[0] == {"size": 3}
