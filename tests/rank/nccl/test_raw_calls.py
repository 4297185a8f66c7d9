"""Calls that reach NCCL directly. Without a GPU, the ranks call the plugin's interface as NCCL would."""

import os
import textwrap

import pytest

import nbflight
from nbflight.protocol.states import OpFlag, OpState
from nbflight.rank.nccl import plugin
from nbflight.recording.model import NONE, RAW_NCCL
from nbflight.recording.user_code import user_frame
from tests.support.hangs import wait_for_finding
from tests.support.scripts import START, Scripts
from tests.support.waiting import wait_for

pytestmark = pytest.mark.skipif(os.environ.get("NBFLIGHT_COMPILED") == "0", reason="the plugin is compiled")
DIRECT = """
from tests.support import direct_nccl
nccl = direct_nccl.Real() if backend == "nccl" else direct_nccl.Imitated()
"""
STAY = "\nprint('done', flush=True); time.sleep(600)"


@pytest.fixture
def start(request, backend, tmp_path):
    driver = request.getfixturevalue("fake_driver") if backend == "gloo" else {}

    def start(code, head=START + DIRECT, **variables):
        variables |= driver | {"BACKEND": backend, "NBFLIGHT_STALL_AFTER": "2"}
        return Scripts(tmp_path, head + textwrap.dedent(code) + STAY, 3, **variables)

    return start


def settled(job):
    """The recording once all ranks are done, and rank 1's operations in it."""
    for rank in range(3):
        job.wait_for_output("done", rank)

    def ended():
        recording = nbflight.load(job.monitor().dump())
        last = recording.operations[recording.operations["rank"] == 1][-1]
        is_over = (recording.operations["state"] == OpState.COMPLETED).all()
        return is_over and recording.signatures[last["signature"]].op == "barrier" and recording

    recording = wait_for(ended, "the operations to end", 20)
    assert recording.diagnose().status == "healthy", recording.diagnose()
    return recording, recording.operations[recording.operations["rank"] == 1]


def test_direct_calls_are_recorded_once_and_in_order_with_pytorchs(start):
    code = """
        x = torch.ones(5, device=device)
        for _ in range(3):
            nccl.all_reduce(7)
            dist.all_reduce(x)
        with nccl.group():
            nccl.send((rank + 1) % 3); nccl.recv((rank - 1) % 3)
        dist.barrier()
    """
    with start(code) as job:
        recording, rows = settled(job)
        assert {rank["plugin"] for rank in job.monitor().status()["ranks"]} == {"on"}
    is_raw = [recording.groups[group].backend == RAW_NCCL for group in rows["group"]]
    assert is_raw[-9:] == [True, False] * 3 + [True, True, False]
    raw = rows[is_raw]
    calls = [recording.signatures[index] for index in raw["signature"]]
    assert [call.op for call in calls] == ["all_reduce"] * 3 + ["ncclSend", "ncclRecv"]
    assert (calls[0].input_shapes, calls[0].input_dtypes) == (((7,),), ("float32",))
    assert list(raw["seq"][:3]) == [1, 2, 3]
    assert list(raw["batch"]) == [NONE] * 3 + [raw["id"][3]] * 2
    assert sum(group.backend == RAW_NCCL and not group.ranks for group in recording.groups) == 1
    assert "Abort may not be able to free" in " ".join(recording.diagnose().notes)


@pytest.mark.parametrize("earlier", [0, 4])
def test_a_rank_that_skips_a_direct_call_is_named(start, earlier):
    code = f"""
        for _ in range({earlier}): nccl.all_reduce(7)
        nccl.wait()
        if rank != 1:
            nccl.expect_hang(); nccl.all_reduce(7); nccl.wait()
    """
    with start(code) as job:
        job.wait_for_output("done", 1)
        finding = wait_for_finding(job.monitor(), "missing", op="all_reduce", seq=earlier + 1)
    assert (finding["culprits"], finding["group"][:5]) == ([1], "NCCL-")


def test_a_direct_recv_that_hangs_is_not_healthy_and_blames_nobody(start):
    with start("if rank == 2: nccl.expect_hang(); nccl.recv(0); nccl.wait()") as job:
        finding = wait_for_finding(job.monitor(), "stalled", op="ncclRecv")
    assert (finding["culprits"], finding["waiting"]) == ([], [2])
    assert "its peers are not known" in finding["summary"]


def test_direct_calls_in_a_graph_are_recorded_at_each_replay_and_a_skipped_one_has_its_cause(start):
    code = """
        nccl.all_reduce(7); nccl.wait()
        replay = nccl.capture(lambda: [nccl.all_reduce(8), nccl.all_reduce(9)])
        for step in range(4):
            if step == 3:
                nccl.expect_hang()
            if step < 3 or rank != 1:
                replay()
                nccl.wait()
    """
    with start(code) as job:
        job.wait_for_output("done", 1)
        wait_for_finding(job.monitor(), "missing", op="all_reduce")
        recording = nbflight.load(job.monitor().dump())
    (finding,) = recording.diagnose().findings
    assert (finding.culprits, finding.seq) == ([1], 8)
    assert finding.cause.source.strip() == "if step < 3 or rank != 1:"
    rows = recording.operations[recording.operations["rank"] == 1]
    replayed = rows[rows["flags"] & OpFlag.REPLAYED != 0]
    assert [recording.signatures[it].input_shapes for it in replayed["signature"]] == [((8,),), ((9,),)] * 3
    assert (replayed["state"] == OpState.COMPLETED).all()
    assert user_frame(recording.stacks[replayed["stack"][0]])


def test_a_plugin_that_came_too_late_says_so(start, backend):
    late = START.replace("nbflight.record()", "") + "nbflight.record()\n"
    code = """
        dist.all_reduce(torch.ones(1, device=device))
        if backend == "gloo":  # As after an operation on a GPU.
            from nbflight.rank import session
            session.active[0].tracker.finished_at = time.monotonic()
    """
    with start(code, late) as job:
        monitor = job.monitor()
        wait_for(lambda: "NCCL had started before" in str(monitor.status()["ranks"]), "the status to say so")


def test_the_users_plugin_is_left_in_place(start):
    code = "assert os.environ['NCCL_PROFILER_PLUGIN'] == 'inspector'"
    with start(code, START, NCCL_PROFILER_PLUGIN="inspector") as job:
        job.wait_for_output("done")
        monitor = job.monitor()
        wait_for(lambda: "another profiler plugin" in str(monitor.status()["ranks"]), "the status to say so")


@pytest.mark.parametrize("file", [".nccl.conf", "named.conf"])
def test_a_plugin_in_nccls_configuration_counts_as_the_users(tmp_path, monkeypatch, file):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / file) if file == "named.conf" else "")
    monkeypatch.delenv(plugin.VARIABLE, raising=False)
    (tmp_path / file).write_text("# NCCL_PROFILER_PLUGIN=old\nNCCL_DEBUG=WARN\n")
    assert not plugin._has_other_plugin()
    (tmp_path / file).write_text("NCCL_DEBUG=WARN\nNCCL_PROFILER_PLUGIN=inspector\n")
    assert plugin._has_other_plugin()


def test_claimed_calls_odd_events_and_a_flood_do_no_harm(start, backend):
    if backend != "gloo":
        pytest.skip("it calls the interface itself")
    code = """
        from ctypes import byref, c_void_p
        from nbflight.rank import session
        from nbflight.rank.nccl import plugin
        with plugin.claiming():
            direct_nccl.Imitated(1).all_reduce(3)
        for kind in (0, 2, 1 << 40):
            assert nccl.plugin.start(nccl.context, byref(c_void_p()), byref(nccl.Collective(kind))) == 0
        assert nccl.plugin.start(None, byref(c_void_p()), byref(nccl.Collective(1 << 9))) == 0
        assert nccl.plugin.stop(None) == nccl.plugin.state(None, 0, None) == nccl.plugin.finalize(None) == 0
        assert plugin.state.calls_seen == 0
        with session.active[0].recorder.ring.lock:  # So that nothing is read meanwhile.
            for _ in range(plugin.MAX_CALLS + 1): nccl.all_reduce(1)
        dist.barrier()
    """
    with start(code) as job:
        job.wait_for_output("done")
        assert "Healthy" not in job.wait_for_verdict("calls too often")


def test_a_capture_whose_replays_cannot_be_seen_is_never_healthy(start, backend):
    if backend != "gloo":
        pytest.skip("it calls the interface itself")
    with start("nccl.is_capturing = True; nccl.all_reduce(7)") as job:
        job.wait_for_verdict("on ranks 0-2 has replays that cannot be seen")
        assert job.monitor().status()["diagnosis"]["status"] == "inconclusive"
