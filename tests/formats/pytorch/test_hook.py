"""Dumps that PyTorch's FlightRecorderHook writes: for nccl2 from torch 2.15 on, and for other backends."""

import json
import pickle

import pytest

import nbflight
from nbflight.formats.pytorch import writer
from nbflight.protocol.states import OpFlag, OpState
from tests.diagnosis.scene import verdict
from tests.formats.pytorch.dumps import BEGINNING_NS, dump, entry, save

C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"
RELEASES = pytest.mark.parametrize("release", ["2.15", "2.16"])


class Job:
    """Ranks that issue calls, recorded as the hook of one release records them. Peers read "->1" or "<-1"."""

    def __init__(self, folder, release="2.16", size=4, backend="nccl2"):
        self.folder, self.release, self.backend = folder, release, backend
        self.all = range(size)
        self.entries = {rank: [] for rank in self.all}

    def _add(self, rank, op, functions, line, took_ns, **more):
        own = self.entries[rank]
        p2p = sum(each["is_p2p"] for each in own) + op.startswith(("send", "recv"))
        issued = BEGINNING_NS + len(own) * 10**5
        frames = [{"name": name, "filename": C10D, "line": 1} for name in functions]
        fields = {
            "op_id": len(own),
            "p2p_seq_id": p2p,
            "state": "completed" if took_ns else "scheduled",
            "retired": bool(took_ns),
            "time_created_ns": issued,
            "time_discovered_started_ns": took_ns and issued + took_ns,
            "time_discovered_completed_ns": took_ns and issued + took_ns,
            "frames": [*frames, {"name": "step", "filename": "/job/train.py", "line": line}],
        }
        own.append(entry(len(own), len(own) + 1 - p2p, op, backend=self.backend) | fields | more)

    def collective(self, ranks, op="all_reduce", ends=True, **more):
        for rank in ranks:
            self._add(rank, op, [op], 10, 10**8 if ends else None, **more)
        return self

    def transfer(self, rank, peer, ends=True, outer=(), line=20, size=64, **more):
        op = "send" if peer.startswith("->") else "recv"
        own, other = ("input", "output") if op == "send" else ("output", "input")
        sizes = {f"{own}_sizes": [[size]], f"{other}_sizes": [], f"{other}_dtypes": []}
        is_instant = self.release == "2.15" and "batch_isend_irecv" in outer
        took_ns = 20_000 if is_instant else 10**8 if ends else None
        self._add(rank, f"{op} {rank}{peer}", [f"i{op}", *outer], line, took_ns, **sizes, **more)
        return self

    def batch(self, rank, *peers, **options):
        for peer in peers:
            self.transfer(rank, peer, outer=["batch_isend_irecv"], **options)
        return self

    def ring(self, ranks, **options):
        for rank in ranks:
            self.batch(rank, f"<-{(rank - 1) % len(self.all)}", f"->{(rank + 1) % len(self.all)}", **options)
        return self

    def load(self, keep=slice(None), stacks=True):
        dumps = {}
        for rank, own in self.entries.items():
            ended = [each["op_id"] for each in own if each["retired"]]
            counts = {
                "last_enqueued_collective": len(own) - 1,
                "last_completed_collective": max([-1, *ended]),
            }
            kept = own[keep] if isinstance(keep, slice) else list(filter(keep, own))
            kept = [each | ({} if stacks else {"frames": None}) for each in kept]
            dumps[rank] = dump(kept, len(self.all), pg_status={"0": counts})
        encode = pickle.dumps if stacks else lambda document: json.dumps(document).encode()
        return nbflight.load(save(self.folder, dumps, encode=encode))

    def diagnose(self, **options):
        return self.load(**options).diagnose()


def unknown_ends(recording):
    return sorted(set(recording.operations["rank"][recording.operations["state"] == OpState.LOST].tolist()))


@RELEASES
@pytest.mark.parametrize("backend", ["nccl2", "nccl-lazy"])
@pytest.mark.parametrize("stacks", [True, False])
def test_a_rank_that_skips_a_batch_is_named(tmp_path, release, backend, stacks):
    job = Job(tmp_path, release, backend=backend).collective(range(4))
    job.ring(job.all).ring(job.all).ring([0]).ring([1, 3], ends=False)
    diagnosis = job.diagnose(stacks=stacks)
    assert verdict(diagnosis) == [("missing", [2])]
    assert diagnosis.findings[0].waiting == [1, 3]


@RELEASES
def test_a_rank_that_waits_for_a_batch_queued_behind_a_stuck_one_is_not_blamed(tmp_path, release):
    job = Job(tmp_path, release).collective(range(4))
    job.batch(1, "<-0", ends=False).batch(1, "->2", ends=False, line=21)
    job.batch(2, "<-1", ends=False).batch(3, "<-2", ends=False)
    assert verdict(job.diagnose()) == [("missing", [0])]


@RELEASES
def test_batches_in_the_wrong_order_are_a_deadlock(tmp_path, release):
    job = Job(tmp_path, release, 2).collective(range(2))
    for rank in job.all:
        job.batch(rank, f"<-{1 - rank}", ends=False).batch(rank, f"->{1 - rank}", ends=False, line=21)
    assert verdict(job.diagnose()) == [("deadlock", [0, 1])]


@RELEASES
def test_lone_receives_that_come_first_are_a_deadlock(tmp_path, release):
    job = Job(tmp_path, release, 2).collective(range(2))
    for rank in job.all:
        job.transfer(rank, f"<-{1 - rank}", ends=False).transfer(rank, f"->{1 - rank}", ends=False)
    assert verdict(job.diagnose()) == [("deadlock", [0, 1])]


@RELEASES
def test_sizes_that_differ_in_a_batch(tmp_path, release):
    job = Job(tmp_path, release, 2).batch(0, "->1", ends=False).batch(1, "<-0", ends=False, size=32)
    (finding,) = job.diagnose().findings
    assert finding.kind == "mismatch"
    assert not any("ended without an error" in line for line in finding.details)


@pytest.mark.parametrize("stacks", [True, False])
def test_a_stuck_batch_whose_calls_all_match_is_no_deadlock(tmp_path, stacks):
    job = Job(tmp_path).collective(range(4)).ring(range(4), ends=False)
    diagnosis = job.diagnose(stacks=stacks)
    assert verdict(diagnosis) == [("stalled", [])]
    assert any("no stacks" in note for note in diagnosis.notes) != stacks


@pytest.mark.parametrize("stacks", [True, False])
@pytest.mark.parametrize("keep", [slice(None), slice(3, None)], ids=["whole", "wrapped"])
def test_the_last_batches_of_torch_2_15_have_no_known_end(tmp_path, stacks, keep):
    job = Job(tmp_path, "2.15").collective(range(4)).ring(range(4)).ring(range(4))
    job.entries[0][-1]["time_discovered_completed_ns"] += 10**8  # It lost the CPU.
    job.entries[0][-1]["time_discovered_started_ns"] += 10**8
    recording = job.load(keep, stacks)
    assert recording.operations["state"][recording.operations["id"] > 0].tolist() == [OpState.LOST] * (
        8 if keep.start else 16
    )
    assert verdict(recording.diagnose()) == []
    assert any("ranks 0-3 may be stuck" in note and "2.15" in note for note in recording.job.notes)


@RELEASES
def test_batches_before_a_completed_collective_are_over(tmp_path, release):
    diagnosis = Job(tmp_path, release).ring(range(4)).collective(range(4)).diagnose()
    assert (diagnosis.status, diagnosis.notes) == ("healthy", [])


def test_the_completed_batches_of_torch_2_16_are_believed(tmp_path):
    diagnosis = Job(tmp_path).ring(range(4)).diagnose()
    assert (diagnosis.status, diagnosis.notes) == ("healthy", [])


def test_an_open_entry_does_not_mean_that_the_gpu_has_not_started_it(tmp_path):
    job = (
        Job(tmp_path).collective(range(4), duration_ms=2.0).collective([0, 1, 2]).collective([3], ends=False)
    )
    recording = job.load()
    assert not (recording.operations["flags"] & OpFlag.TIMED.value).any()
    assert "Rank 3 never finished all_reduce #2" in str(recording.diagnose())


def test_pg_status_counts_from_0(tmp_path):
    job = Job(tmp_path).collective(range(4)).collective([0, 1, 2]).collective([3], ends=False)
    assert verdict(job.diagnose(keep=lambda each: not each["retired"])) == [("stalled", [3])]


@pytest.mark.parametrize(("backend", "unknown"), [("nccl2", []), ("gloo", [0, 1, 2, 3])])
def test_a_call_that_raised_is_no_hang(tmp_path, backend, unknown):
    recording = Job(tmp_path, backend=backend).collective(range(4), ends=False).collective(range(4)).load()
    assert verdict(recording.diagnose()) == []
    assert unknown_ends(recording) == unknown


def test_a_backend_that_reports_no_ends(tmp_path):
    job = Job(tmp_path, backend="mpi").collective(range(4), ends=False, retired=True)
    assert unknown_ends(job.load()) == [0, 1, 2, 3]
    assert "does not record when they end on mpi" in job.diagnose().notes[0]
    assert verdict(job.collective([0, 1, 3], ends=False, retired=True).diagnose()) == [("missing", [2])]


def test_gloo_transfers_may_have_tags_so_their_sizes_are_not_compared(tmp_path):
    job = Job(tmp_path, size=2, backend="gloo")
    job.transfer(0, "->1").transfer(0, "->1", size=8).transfer(1, "<-0", size=8).transfer(1, "<-0")
    assert job.diagnose().status == "healthy"
    recording = job.transfer(0, "->1", ends=False).transfer(1, "<-0", ends=False).load()
    assert unknown_ends(recording) == [0, 1]
    assert "no tags" in recording.job.notes[0]


def test_in_a_wrapped_gloo_dump_only_a_blocking_call_is_surely_open(tmp_path):
    job = Job(tmp_path, size=2, backend="gloo").collective(range(2)).collective(range(2))
    job.transfer(0, "->1", ends=False).transfer(1, "<-0")
    assert verdict(job.diagnose(keep=slice(1, None))) == []
    job.transfer(0, "<-1", ends=False, outer=["recv"])
    assert verdict(job.diagnose(keep=slice(1, None))) == [("missing", [1])]


@pytest.mark.parametrize("backend", ["nccl2", "nccl-lazy", "zccl"])
def test_an_export_has_the_form_that_every_torchfrtrace_reads(tmp_path, backend):
    (tmp_path / "in").mkdir()
    job = Job(tmp_path / "in", backend=backend).collective(range(4)).ring([0]).ring([1, 3], ends=False)
    (tmp_path / "out").mkdir()
    writer.write(job.load(), tmp_path / "out")
    entries = pickle.loads((tmp_path / "out/nccl_trace_rank_1").read_bytes())["entries"]
    names = ["nccl:all_reduce", "nccl:recv 1<-0", "nccl:send 1->2", "nccl:coalesced"]
    assert [each["profiling_name"] for each in entries] == names
    assert verdict(nbflight.load(tmp_path / "out").diagnose()) == [("missing", [2])]
