from hypothesis import given, settings
from hypothesis import strategies as st

from nbflight.notebook.output.folding import HOLD_S, OutputFolder, Piece

START = 1000.0


def folder_of(*outputs):
    folder = OutputFolder()
    for rank, lines in enumerate(outputs):
        for line in lines:
            folder.add(rank, Piece("line", line, line, START))
    return folder


def taken(folder, after_s=0, writing=()):
    return [(list(folded), folded[min(folded)].content) for folded in folder.take(START + after_s, writing)]


def test_equal_lines_are_folded_around_those_that_differ():
    folded = taken(folder_of(["extra", "a", "0", "z"], ["a", "1", "z"]))
    assert folded == [([0], "extra"), ([0, 1], "a"), ([0], "0"), ([1], "1"), ([0, 1], "z")]


def test_a_line_waits_only_briefly_for_the_other_ranks():
    folder = folder_of(["both", "one"], ["both"])
    assert taken(folder, writing=[0, 1]) == [([0, 1], "both")]
    assert taken(folder, HOLD_S, writing=[0, 1]) == [([0], "one")]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from("abc"), max_size=8), min_size=1, max_size=4))
def test_folding_keeps_each_ranks_lines_in_order(outputs):
    folded = taken(folder_of(*outputs))
    assert [[line for ranks, line in folded if rank in ranks] for rank in range(len(outputs))] == outputs
