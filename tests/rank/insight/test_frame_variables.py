import sys
import weakref
from types import SimpleNamespace

from nbflight.rank.insight.frame_variables import all_variables, variables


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


def test_a_function_that_only_seems_to_use_its_locals_is_read_and_released():
    def step(model):
        batch = Tensor()
        alive = weakref.ref(batch)
        model.eval(), vars(model)
        names = set(variables(sys._getframe())) & set(all_variables(sys._getframe()))
        del batch
        return "batch" in names, alive()

    assert step(SimpleNamespace(eval=int)) == (True, None)


def test_a_frames_own_locals_stay_as_it_took_them():
    def by_locals(size):
        arguments = locals()
        later = 1
        variables(sys._getframe())
        return arguments, later

    def by_vars(size):
        arguments = vars()
        later = 1
        variables(sys._getframe())
        return arguments, later

    assert by_locals(3)[0] == by_vars(3)[0] == {"size": 3}
