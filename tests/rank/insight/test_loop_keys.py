"""The bytecode of loops differs in every version of Python."""

import sys
import textwrap

import pytest

from nbflight.rank.insight.loop_keys import keys_in


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(
    ("loop", "keys"),
    [
        ("for name, value in totals.items(): call(value)", ["loss", "acc"]),
        ("for name in totals: call(name)", ["loss", "acc"]),
        ("for name in list(totals): call(totals[name])", ["loss", "acc"]),
        ("for number in by_class.keys(): call(number)", [7, 3]),
        ("[call(value) for name, value in totals.items()]", ["loss", "acc"]),
        ("{name: call(totals[name]) for name in totals}", ["loss", "acc"]),
        ("for prompt in list(totals): call(1)", []),
        ("for step in range(2): call(step)", []),
        ("for step, name in enumerate(totals): call(step)", []),
    ],
)
def test_only_loops_over_keys_have_keys(loop, keys, in_function):
    seen = []
    namespace = {
        "totals": {"loss": 1, "acc": 2},
        "by_class": {7: 1, 3: 2},
        "call": lambda _: seen.extend(key for _, key in keys_in(sys._getframe(1))),
    }
    source = f"def main():\n{textwrap.indent(loop, ' ')}\nmain()" if in_function else loop
    exec(source, namespace)
    assert seen == keys
