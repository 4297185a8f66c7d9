"""The quirks of what PyTorch records."""

import nbflight
from tests.diagnosis.scene import verdict
from tests.formats.dumps import dump, entry, save

NO_SIZES = {"input_sizes": [], "output_sizes": [], "input_dtypes": [], "output_dtypes": []}


def verdict_of(folder, entries_by_rank, **more):
    size = len(entries_by_rank)
    save(folder, {rank: dump(entries, size, **more) for rank, entries in enumerate(entries_by_rank)})
    return verdict(nbflight.load(folder).diagnose())


def test_unknown_operations_backends_and_fields_are_tolerated(tmp_path):
    def entries(size):
        return [entry(0, 1, "teleport", backend="zccl", input_sizes=[[size]], mood={"a": [1]})]

    assert verdict_of(tmp_path, [entries(1), entries(2)], future=[]) == []


def test_an_uneven_all_gather_is_one_coalesced_operation(tmp_path):
    def entries(rank):
        parts = [entry(i, 1, "_broadcast_oop", "scheduled", input_sizes=[[rank + i]]) for i in range(2)]
        return [*parts, entry(2, 1, "coalesced", **NO_SIZES), entry(3, 2)]

    assert verdict_of(tmp_path, [entries(0), entries(1)]) == []


def test_batches_that_move_the_counter_of_collectives_as_in_torch_2_4(tmp_path):
    def in_pair(op):
        return [entry(0, 1, op, "scheduled"), entry(1, 1, "coalesced", **NO_SIZES), entry(2, 2, "broadcast")]

    assert (
        verdict_of(tmp_path, [in_pair("send 0->1"), in_pair("recv 1<-0"), [entry(0, 1, "broadcast")]]) == []
    )


def test_peers_are_numbered_within_their_group(tmp_path):
    config = {"0": {"desc": "default_pg", "ranks": "[0, 1, 2]"}, "1": {"desc": "pp", "ranks": "[2, 0]"}}
    recv = entry(1, 0, "recv 1<-0", "scheduled", group=("1", "pp"), p2p_seq_id=1)
    assert verdict_of(tmp_path, [[entry(0, 1), recv], [entry(0, 1)], [entry(0, 1)]], pg_config=config) == [
        ("missing", [2])
    ]


def test_pg_status_tells_that_a_rank_without_entries_has_finished(tmp_path):
    status = {"0": {"last_enqueued_collective": "7", "last_completed_collective": "7"}}
    assert verdict_of(tmp_path, [[entry(6, 7, state="scheduled")], []], pg_status=status) == [
        ("stalled", [0])
    ]


def test_a_ring_that_has_lost_the_first_world_is_matched_with_the_second(tmp_path):
    first, second = entry(0, 1, input_sizes=[[3]]), entry(1, 1, pg_id=1)
    assert verdict_of(tmp_path, [[first, second], [second]]) == []


def test_a_gloo_entry_that_is_retired_a_moment_late(tmp_path):
    assert (
        verdict_of(tmp_path, [[entry(0, 1, backend="gloo")], [entry(0, 1, state="", backend="gloo")]]) == []
    )


def test_an_all_to_all_that_sends_more_than_is_expected(tmp_path):
    usual, odd = ([entry(0, 1, "all_to_all", input_sizes=[[size]])] for size in (64, 70))
    assert verdict_of(tmp_path, [usual, odd, usual]) == [("mismatch", [1])]


def test_a_small_broadcast_that_only_its_root_called(tmp_path):
    assert verdict_of(tmp_path, [[entry(0, 1), entry(1, 2, "broadcast")], [entry(0, 1)]]) == [
        ("missing", [1])
    ]


def test_open_operations_that_a_ring_has_overwritten_are_not_taken_for_finished(tmp_path):
    status = {"0": {"last_enqueued_collective": 30, "last_completed_collective": 5}}
    rings = [[entry(seq, seq, state="scheduled") for seq in range(first, 31)] for first in (20, 22)]
    assert verdict_of(tmp_path, rings, pg_status=status) == [("stalled", [])]
