"""Seeded logs of a job in which one rank has left out a collective."""

import random

import pytest

from tests.formats.logs.writing import MANGLINGS, blamed, diagnose, dump_signal, mangled, table, timeout


@pytest.mark.parametrize("seed", range(40))
def test_an_excerpt_blames_the_culprit_or_nobody(tmp_path, seed):
    rng = random.Random(seed)
    world_size, seq = rng.randrange(2, 20), rng.choice((1, 7, 123_456))
    culprit, first = rng.sample(range(world_size), 2)
    lines = dump_signal(culprit, seq - 1 or -1, seq - 1 or -1, first)
    for rank in set(range(world_size)) - {culprit}:
        lines += timeout(rank, seq) + dump_signal(rank, seq, seq - 1 or -1, first)
    rng.shuffle(lines)
    how = rng.choice(list(MANGLINGS))
    assert blamed(diagnose(tmp_path, mangled(lines + table((first, -6)), how, seed))) == [
        ("missing", [culprit])
    ]

    for _ in range(5):
        excerpt = rng.sample(lines, rng.randrange(1, len(lines))) + table((first, -6))
        assert all(culprits in ([], [culprit]) for _, culprits in blamed(diagnose(tmp_path, excerpt)))
