"""Which variables are shown with an exception."""

import traceback

import pytest

from nbflight.rank.insight.exceptions import summarise_locals

AT_TOP_LEVEL = """
from collections.abc import Sized
unrelated, rate, batches = "setting", 0.5, [[1], []]
for epoch in range(2):
    elsewhere = unrelated
    for batch in batches:
        print(
            Sized,
            max(batch, key=None if rate
                else Sized),
        )
"""
IN_A_FUNCTION = """
scale = 2
def mean(name, batch):
    return scale / len(batch)
mean("loss", [])
"""


def locals_of(source, folder):
    (folder / "train.py").write_text(source)
    with pytest.raises((ValueError, ZeroDivisionError)) as caught:
        exec(compile(source, folder / "train.py", "exec"), {})
    return list(summarise_locals(list(traceback.walk_tb(caught.tb))[::-1])[0].items())


def test_the_top_level_shows_only_its_statement_and_the_loops_around_it(tmp_path):
    assert locals_of(AT_TOP_LEVEL, tmp_path) == [
        ("batch", "list of 0"),
        ("rate", "0.5"),
        ("batches", "list of 2"),
        ("epoch", "0"),
    ]


def test_a_function_shows_all_its_own_with_those_of_the_statement_first(tmp_path):
    assert locals_of(IN_A_FUNCTION, tmp_path) == [("batch", "list of 0"), ("name", "str of 4")]
