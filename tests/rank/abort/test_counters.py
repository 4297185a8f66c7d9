"""Reading the integers that may count steps."""

from types import SimpleNamespace

from nbflight.rank.abort.counters import Counters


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
