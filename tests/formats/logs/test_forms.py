"""Each form of message, and what may be concluded from it."""

import gzip
import json
from pathlib import Path

import pytest

import nbflight
from nbflight.cli import main
from nbflight.formats import nbflight_file
from nbflight.formats.pytorch import writer
from tests.diagnosis.scene import Scene
from tests.formats.logs.writing import (
    HEADER,
    MANGLINGS,
    blamed,
    diagnose,
    dump_signal,
    mangled,
    table,
    timeout,
    traceback,
)
from tests.support.dumps import ROOT, is_right

GLOO_TIMEOUT = (
    "RuntimeError: [/gloo/transport/tcp/buffer.cc:78] Timed out waiting 1800000ms for recv operation"
)
OLD = (
    "[E ProcessGroupNCCL.cpp:475] [Rank {}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, "
)
FINGERPRINT = (
    "Rank {} is running collective: "
    "CollectiveFingerPrint(SequenceNumber=4, OpType=ALLREDUCE, TensorShape=[{}]"
)
DESYNC = [
    "- To our best knowledge, the lagging/dead/mismatched ranks that caused the desync are:",
    "  - [2] finished collective #2, but didn't join collective #3 (count from 1)",
]
JOINED = ["  - [0, 1] joined but didn't finish collective #3 (count from 1)"]
SKIPPED = [*timeout(0, 1206), *timeout(2, 1206), *dump_signal(1, 1205, 1205), *table((0, -6), rank1=-15)]
CASES = {
    "a rank is behind": (SKIPPED, [("missing", [1])]),
    "a rank is only absent": ([*timeout(0, 6), *timeout(2, 6)], [("stalled", [])]),
    "a rank is only torn down": ([*timeout(0, 6), *table((0, -6), rank1=-9)], [("stalled", [])]),
    "a rank is behind, but waits elsewhere": (
        [*timeout(0, 6), *timeout(1, 2, group="PG ID 1 PG GUID 4(tp)", member=0), *dump_signal(1, 5, 5)],
        [("stalled", [])],
    ),
    "the rank that signalled was waiting": (
        [*timeout(0, 2, group="PG ID 1 PG GUID 4(tp)"), *dump_signal(1, 5, 5, origin=1)],
        [("stalled", [])],
    ),
    "operations differ": ([*timeout(0, 6), *timeout(1, 6, "BROADCAST"), *timeout(2, 6)], [("mismatch", [1])]),
    "sizes differ": ([*timeout(0, 6), *timeout(1, 6), *timeout(2, 6, size=1)], [("mismatch", [2])]),
    "sizes may differ": (
        [*timeout(0, 6, "ALLTOALL_BASE"), *timeout(1, 6, "ALLTOALL_BASE", 1)],
        [("stalled", [])],
    ),
    "groups differ": (
        [*timeout(0, 6, group="PG ID 1 PG GUID 1"), *timeout(1, 6, "BROADCAST", group="PG ID 1 PG GUID 2")],
        [("stalled", [])],
    ),
    "groups are not named": ([timeout(0, 6)[0], timeout(1, 6, "BROADCAST", member=0)[0]], [("stalled", [])]),
    "sends count by themselves": ([*timeout(0, 9, "SEND"), *timeout(1, 3, "RECV")], [("stalled", [])]),
    "a root leaves a broadcast early": (
        [*timeout(1, 6, "BROADCAST"), *dump_signal(0, 6, 6, 1)],
        [("stalled", [])],
    ),
    "one never finishes": ([*timeout(0, 7), *timeout(1, 6), *timeout(2, 7)], [("stalled", [1])]),
    "no prefixes": (
        [
            OLD.format(rank) + f"OpType={op}, Timeout(ms)=1800000)"
            for rank, op in enumerate(["ALLGATHER", "ALLREDUCE", "ALLREDUCE"])
        ],
        [("mismatch", [0])],
    ),
    "an old form, with garbage": (
        [
            f"{HEADER} [PG 0 Rank 2] Timeout at NCCL work: 1, last enqueued NCCL work: 1, "
            "last completed NCCL work: 94713",
            f"{HEADER} [PG 0 Rank 1] Received a global timeout from another rank and will start to "
            "dump the debug "
            "info. Last enqueued NCCL work: -1, last completed NCCL work: 18446744073709551615.",
        ],
        [("missing", [1])],
    ),
    "an old number of a group is each rank's own": (
        [line for rank, seq in enumerate((5, 9, 9)) for line in timeout(rank, seq, group="PG 1", member=0)],
        [("stalled", [])],
    ),
    "a desync report alone": (["- [0] Timeout at collective: ALLREDUCE, #3", *DESYNC], [("missing", [2])]),
    "a fault of the GPU": (
        [
            f"[rank1]:{HEADER} [PG 0 Rank 1] Process group watchdog thread terminated with exception: "
            "CUDA error: unspecified launch failure",
            *timeout(0, 6),
        ],
        [("raised", [1])],
    ),
    "a desync report": (DESYNC + JOINED, [("missing", [2])]),
    "a desync report counts differently": ([*timeout(0, 2), *timeout(1, 2), *DESYNC], [("missing", [2])]),
    "monitored_barrier": (
        traceback(0, "RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 2000 ms"),
        [("missing", [1, 3])],
    ),
    "TORCH_DISTRIBUTED_DEBUG": (
        [
            f"Detected mismatch between collectives on ranks. {FINGERPRINT.format(rank, 10)}), "
            f"but {FINGERPRINT.format(1, 20)})"
            for rank in (0, 2)
        ],
        [("mismatch", [1])],
    ),
    "an exception": (
        [
            *traceback(0, GLOO_TIMEOUT),
            *traceback(1, "torch.OutOfMemoryError: CUDA out of memory."),
            *table((0, 1)),
        ],
        [("raised", [1])],
    ),
    "a timeout of its own": (
        traceback(1, "RuntimeError: DataLoader timed out after 5 seconds"),
        [("raised", [1])],
    ),
    "an exception after a timeout": (
        [*timeout(0, 6), *traceback(0, "EOFError: Ran out of input")],
        [("stalled", [])],
    ),
    "Gloo's timeouts": (traceback(0, GLOO_TIMEOUT, inside=["all_reduce"]), [("stalled", [])]),
    "an exception without a prefix": (
        [*traceback(None, "KeyError: 3"), *table((2, 1), rank0=-15)],
        [("raised", [2])],
    ),
    "one that may have been caught": ([*traceback(None, "KeyError: 3"), *timeout(0, 6)], [("stalled", [])]),
    "mp.spawn": (
        ["-- Process 1 terminated with the following error:", *traceback(None, "KeyError: 3")],
        [("raised", [1])],
    ),
    "the out-of-memory killer": (table((3, -9), rank0=-15), [("dead", [3])]),
    "an abort of unknown cause": (table((3, -6), rank0=-15), []),
    "Ctrl-C": (traceback(0, "KeyboardInterrupt"), []),
}


@pytest.mark.parametrize("name", CASES)
def test_what_a_log_shows(tmp_path, name):
    lines, expected = CASES[name]
    diagnosis = diagnose(tmp_path, lines)
    assert (blamed(diagnosis), diagnosis.status) == (expected, "fault" if expected else "inconclusive")
    for how in MANGLINGS:
        assert blamed(diagnose(tmp_path, mangled(lines, how))) == expected, how
    nbflight_file.write(nbflight.load(tmp_path / "job.log"), tmp_path / "saved.nbflight")
    assert blamed(nbflight.load(tmp_path / "saved.nbflight").diagnose()) == expected


def test_no_cut_gives_a_wrong_culprit(tmp_path):
    text = "\n".join([*timeout(0, 1206), *dump_signal(2, 1206, 1205), *dump_signal(1, 1205, 1205)])
    for end in range(200, len(text), 3):
        lines = [text[:end], "2026-03-14 next line"]
        assert blamed(diagnose(tmp_path, lines)) in ([("stalled", [])], [("missing", [1])]), text[:end]


def test_a_victim_is_not_the_root_cause(tmp_path):
    assert '"Root Cause" (rank 0) is only the first process to end' in diagnose(tmp_path, SKIPPED).notes[-1]


def test_the_stack_of_the_failed_collective_gives_the_line(tmp_path):
    stack = [
        f"[rank0]:{HEADER} Stack trace of the failed collective: ",
        "#0 all_reduce from /venv/site-packages/torch/distributed/distributed_c10d.py:2810",
        "#1 evaluate from /project/train.py:88",
    ]
    (finding,) = diagnose(tmp_path, SKIPPED + stack).findings
    assert [(it.ranks, it.file, it.line) for it in finding.locations] == [([0], "/project/train.py", 88)]


def test_strings_are_masked_as_in_a_recording(tmp_path):
    diagnosis = diagnose(tmp_path, traceback(1, "ValueError: no access with sk-9fJ2kQ81x"))
    assert diagnosis.findings[0].cause.line == 41
    assert "hunter2" not in str(diagnosis)
    assert "9fJ2" not in str(diagnosis)


@pytest.mark.parametrize("options", [{"encoding": "utf-16"}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_a_log_as_windows_saves_it(tmp_path, options):
    assert blamed(diagnose(tmp_path, SKIPPED, **options)) == [("missing", [1])]


def test_a_folder_with_a_file_for_each_rank(tmp_path):
    (tmp_path / "train.py").write_text("\n".join(traceback(0, "KeyError: 1")))
    (tmp_path / "rank0.err").write_text("\n".join(timeout(0, 6)))
    (tmp_path / "rank1.log.gz").write_bytes(gzip.compress("\n".join(traceback(None, "KeyError: 1")).encode()))
    assert blamed(nbflight.load(tmp_path).diagnose()) == [("raised", [1])]


def test_of_two_runs_in_one_file_the_last_is_explained(tmp_path):
    banner = "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default"
    diagnosis = diagnose(tmp_path, [banner, *timeout(0, 4), *dump_signal(2, 3, 3), banner, *SKIPPED])
    assert blamed(diagnosis) == [("missing", [1])]
    assert "more than one run" in diagnosis.notes[0]


@pytest.mark.parametrize(
    "text", ["Training went well.\n", "Bye\n" * 100_000, "x" * 3_000_000], ids=["T", "B", "long"]
)
def test_text_that_shows_no_failure_is_refused_with_advice(tmp_path, capsys, text):
    (tmp_path / "job.log").write_text(text)
    assert main(["analyze", str(tmp_path / "job.log")]) == 2
    assert "shows no timeout, traceback or failed rank" in capsys.readouterr().err


def test_a_rank_past_the_limit_is_refused(tmp_path):
    with pytest.raises(nbflight.FlightError, match="over the limit"):
        diagnose(tmp_path, timeout(9_999_999, 1))


@pytest.mark.parametrize(
    "case", sorted(Path(ROOT).parent.glob("logs/*-*")) if ROOT else [], ids=lambda it: it.name
)
def test_real_logs(case, tmp_path):
    expected = json.loads((case / "expected.json").read_text())
    lines = (case / "job.log").read_text().splitlines()
    assert is_right(nbflight.load(case).diagnose().to_dict(), expected)
    for how in MANGLINGS:
        for seed in range(5 if how == "wrapped" else 1):
            assert is_right(diagnose(tmp_path, mangled(lines, how, seed)).to_dict(), expected), (how, seed)


@pytest.fixture
def dumps(tmp_path):
    """Ranks 0 and 1 wait in all_reduce #1. Ranks 2 and 3 have left no dump."""
    writer.write(Scene().open([0, 1]).recording(), tmp_path)
    for path in tmp_path.glob("*_[23]*"):
        path.unlink()
    assert blamed(nbflight.load(tmp_path).diagnose()) == [("missing", [2, 3])]
    return tmp_path


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (timeout(2, 1), [("missing", [3])]),
        (traceback(3, "KeyError: 1"), [("raised", [3])]),
        ([*timeout(0, 77), *traceback(3, "KeyError: 1")], [("missing", [2, 3])]),
    ],
    ids=["a rank was waiting too", "a rank raised", "another run"],
)
def test_a_log_beside_dumps_adds_to_them(dumps, lines, expected):
    (dumps / "job.log").write_text("\n".join(lines))
    assert blamed(nbflight.load(dumps).diagnose()) == expected
