"""The quirks of what PyTorch records."""

import nbflight
from tests.diagnosis.scene import verdict
from tests.formats.pytorch.dumps import dump, entry, save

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


def grid(*groups):
    return {str(name): {"desc": "", "ranks": str(ranks)} for name, ranks in enumerate(groups, 1)}


def counts(**by_id):
    return {
        key[1:]: {"last_enqueued_collective": issued, "last_completed_collective": completed}
        for key, (issued, completed) in by_id.items()
    }


def test_what_nccl_retired_without_completing_is_still_stuck(tmp_path):
    def gave_up(op):
        return [entry(0, 1), entry(1, 1, op, "scheduled", retired=True, p2p_seq_id=1)]

    assert verdict_of(tmp_path, [gave_up("recv 0<-1"), gave_up("recv 1<-0")]) == [("deadlock", [0, 1])]


def test_after_a_gpu_error_entries_that_have_run_wait_for_nobody(tmp_path):
    def active(index, seq, op="all_reduce", group="1"):
        return entry(index, seq, op, "scheduled", group=(group, ""))

    entries = [
        [active(7, 0, "recv 0<-1", "2"), active(8, 5)],
        [active(9, 6)],
        [active(3, 0, "send 1->0", "2")],
    ]
    statuses = [counts(_1=(5, 4)), counts(_1=(6, 5)), {}]
    config = grid([0, 1], [0, 2])
    save(tmp_path, {i: dump(entries[i], pg_config=config, pg_status=statuses[i]) for i in range(3)})
    assert verdict(nbflight.load(tmp_path).diagnose()) == [("stalled", [0])]


def test_pg_status_is_understood_where_groups_have_hashes_for_names(tmp_path):
    config = {"9fe1": {"desc": "tp", "ranks": "[0, 1]"}}
    stuck = entry(6, 7, state="scheduled", process_group=("9fe1", "tp"))
    assert verdict_of(tmp_path, [[stuck], []], pg_config=config, pg_status=counts(_0=(7, 7))) == [
        ("stalled", [0])
    ]


def test_ranks_that_timed_out_in_a_gloo_mismatch_only_wait(tmp_path):
    def on(index, seq, group, op="all_reduce", state="completed"):
        return entry(index, seq, op, state, "gloo", (group, "undefined"))

    entries = [
        [on(0, 1, "1", "broadcast")],
        [on(0, 1, "1")],
        [on(0, 1, "2"), on(1, 1, "1")],
        [on(0, 1, "2"), on(1, 2, "2", state="scheduled")],
    ]
    assert verdict_of(tmp_path, entries, pg_config={}) == [("mismatch", [0])]


def test_a_gloo_rank_with_no_active_entries_can_be_the_missing_member(tmp_path):
    entries = [[entry(6, 4, "barrier", "scheduled", "gloo", (name, "undefined"))] for name in "12"]
    assert verdict_of(tmp_path, [*entries, []], pg_config={}, pg_status=counts(_1=(3, 3))) == [
        ("missing", [2])
    ]


def test_a_gpu_that_never_started_explains_more_than_a_lost_dump(tmp_path):
    save(tmp_path, {0: dump([entry(0, 1, duration_ms=1.0), entry(1, 2, state="scheduled")], 2)})
    assert verdict(nbflight.load(tmp_path).diagnose()) == [("stalled", [0])]


def test_a_rank_without_a_dump_may_wait_for_one_that_waits(tmp_path):
    def on(group, *states):
        return [entry(int(group) * 9 + i, i + 1, state=it, group=(group, "")) for i, it in enumerate(states)]

    entries = {0: on("1", "completed"), 1: on("2", "completed") + on("1", "completed", "scheduled")}
    entries[1] = [each | {"record_id": index} for index, each in enumerate(entries[1])]
    entries[3] = on("3", "scheduled")
    config = grid([0, 1], [1, 2], [2, 3])
    save(tmp_path, {rank: dump(own, pg_config=config) for rank, own in entries.items()})
    assert verdict(nbflight.load(tmp_path).diagnose()) == [("missing", [0])]


def test_gloo_lists_no_ranks_but_a_lone_member_shows_that_the_last_dump_is_lost(tmp_path):
    def on(group, *states):
        return [entry(i, i + 1, "barrier", it, "gloo", (group, "undefined")) for i, it in enumerate(states)]

    entries = [on("1", "completed"), on("1", "completed"), on("2", "completed", "scheduled")]
    assert verdict_of(tmp_path, entries, pg_config={}) == [("missing", [3])]
