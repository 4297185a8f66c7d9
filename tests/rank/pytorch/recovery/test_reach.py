"""Finding and naming the tensors that variables lead to."""

from collections import OrderedDict, defaultdict, deque, namedtuple
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from nbflight.rank.abort import reach
from nbflight.rank.pytorch.recovery.inventory import names_of_tensors
from nbflight.rank.pytorch.recovery.reach import TensorReach


class Slotted:
    __slots__ = ("kept",)

    def __init__(self, kept):
        self.kept = kept


class Hostile:
    def __init__(self, kept):
        object.__setattr__(self, "kept", kept)

    def __getattribute__(self, name):
        raise SystemExit("the user's code was run")


def nested(value, depth):
    return value if not depth else SimpleNamespace(a=nested(value, depth - 1))


def with_attribute(tensor):
    module = torch.nn.Sequential(torch.nn.Identity())
    module[0].cache = tensor
    return module


@pytest.mark.parametrize(
    ("hold", "name"),
    [
        (lambda tensor: {"a": [0, tensor]}, "x['a'][1]"),
        (lambda tensor: nested(tensor, 9), "x" + ".a" * 9),
        (lambda tensor: deque([tensor]), "x[0]"),
        (lambda tensor: OrderedDict(a=defaultdict(list, b=tensor)), "x['a']['b']"),
        (lambda tensor: namedtuple("Pair", "a b")(0, tensor), "x[1]"),
        (lambda tensor: [*([] for _ in range(5000)), with_attribute(tensor)], "x[5000].0.cache"),
        (Hostile, "x.kept"),
        (with_attribute, "x.0.cache"),
        (Slotted, "x"),
        (lambda tensor: {tensor}, "x"),
        (lambda tensor: lambda: tensor, "x"),
        (lambda tensor: partial(print, tensor), "x"),
        (lambda tensor: (tensor for _ in range(2)), "x"),
    ],
)
def test_a_tensor_is_found_and_named_wherever_it_is_kept(hold, name):
    found = TensorReach({"x": hold(torch.ones(2)), "torch": torch})
    assert names_of_tensors(found, lambda _: True) == [name]


def test_several_tensors_are_named_by_what_holds_them():
    trainer = SimpleNamespace(ema=[torch.ones(1), torch.ones(1)], net=torch.nn.Linear(1, 1))
    assert names_of_tensors(TensorReach({"trainer": trainer}), lambda _: True) == [
        "trainer.ema",
        "trainer.net",
    ]


def test_a_large_container_of_data_is_not_searched():
    found = TensorReach({"data": [{"tokens": [1], "label": torch.ones(1)} for _ in range(50_000)]})
    assert len(found.found) == 1
    assert found.unsearched == []


def test_a_search_that_is_cut_short_says_where(monkeypatch):
    monkeypatch.setattr(reach, "MAX_OBJECTS", 1000)
    found = TensorReach({"grid": [[[] for _ in range(99)] for _ in range(99)], "near": torch.ones(1)})
    assert found.unsearched == ["grid"]
    assert len(found.tensors()) == 1
