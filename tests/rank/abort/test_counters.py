"""Reading the integers that may count steps."""

from types import SimpleNamespace

import pytest

from nbflight.rank.abort.counters import Counters
from nbflight.rank.abort.report import explain


def test_an_attribute_that_counts_is_read_at_every_step_and_a_setting_is_not():
    trainer = SimpleNamespace(state={"step": 0}, **{f"setting{number}": number for number in range(99)})
    namespace = {"trainer": trainer, "done": 0}
    counters = Counters()
    for step in range(100):
        found = counters.at_step(namespace)
        assert (found["trainer.state['step']"], found["done"]) == (step, step)
        trainer.state["step"] = namespace["done"] = step + 1
    assert len(found) == 2


def test_a_counter_whose_holder_has_gone_is_left_out():
    namespace = {"trainer": SimpleNamespace(step=0)}
    counters = Counters()
    for _ in range(5):
        counters.at_step(namespace)
        namespace["trainer"].step += 1
    namespace["trainer"] = None
    assert counters.at_step(namespace) == {}


@pytest.mark.parametrize(("on_the_last_rank", "differs"), [(4, False), (3, True)])
def test_a_counter_that_ran_ahead_is_compared_as_it_was_at_the_dropped_step(on_the_last_rank, differs):
    ahead = {"rewound": True, "undone_steps": 5, "counters": {"done": 9}, "counters_ahead": {"done": [4, 9]}}
    reports = [{"rank": 0, **ahead}, {"rank": 1, "counters": {"done": on_the_last_rank}}]
    text = " ".join(explain(reports))
    assert "`done` is 9 and was 4" in text
    assert ("`done` is not the same on every rank" in text) == differs


def test_a_counter_that_differs_is_named_among_many_that_do_not():
    equal = {f"count{number}": 7 for number in range(50)}
    reports = [{"rank": rank, "rewound": True, "counters": equal | {"steps": 4 - rank}} for rank in range(2)]
    assert "`steps` is not the same on every rank" in " ".join(explain(reports))
