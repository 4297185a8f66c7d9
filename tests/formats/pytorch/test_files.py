"""Dumps as users bring them: named anyhow, packed, damaged, mixed up, or made to do harm."""

import gzip
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import zipfile
from functools import reduce
from random import Random

import psutil
import pytest

import nbflight
from nbflight.cli import main
from nbflight.diagnosis.report import describe, desync_report
from tests.diagnosis.scene import verdict
from tests.formats.pytorch.dumps import BEGINNING_NS, VERSIONS, as_version, dump, entry, save, skipped

MISSING = [("missing", [2])]


def verdict_of(*paths):
    return verdict(nbflight.load(*paths).diagnose())


def refusal(capsys, *paths):
    assert main(["analyze", *map(str, paths)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("version", VERSIONS)
def test_every_version(version, tmp_path):
    save(tmp_path, {rank: as_version(document, version) for rank, document in skipped().items()})
    (finding,) = nbflight.load(tmp_path).diagnose().findings
    assert finding.summary == "Rank 2 never called all_reduce #3; ranks 0, 1, 3 wait for it at train.py:41."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json(encoding, tmp_path):
    save(
        tmp_path, skipped(), "rank_{}.json", lambda document: json.dumps(document, indent=2).encode(encoding)
    )
    assert verdict_of(tmp_path) == MISSING


def test_json_whose_numbers_a_tool_has_turned_into_floats(tmp_path):
    def encode(document):
        return json.dumps(
            document | {"entries": json.loads(json.dumps(document["entries"]), parse_int=float)}
        ).encode()

    assert verdict_of(save(tmp_path, skipped(), "rank_{}.json", encode)) == MISSING


@pytest.mark.parametrize(
    "name",
    [
        "_dump_{}",
        "comm_lib_trace_rank_{}.pkl",
        "nccl_trace_rank_10.0.0.{host}_{}",
        "node{host}/logs/rank_{:05}",
        "rank{}_node{host}.pickle",
        "rank_{}_1750000000",
        "rank_{} (1)",
        "rank_{}/flight.bin",
        "rank_{}/attempt_0/dump_1.pkl",
        "rank_{0}_pid2071{0}",
        "job123_{}_of_4.pkl",
        "résumé {}",
    ],
)
def test_names(name, tmp_path):
    assert verdict_of(save(tmp_path, skipped(), name)) == MISSING


def test_unrelated_files_are_passed_over(tmp_path):
    save(tmp_path, skipped())
    os.mkfifo(tmp_path / "nccl_trace_rank_0.pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    clutter = {
        "rank_0.log": b"cuda is there\n",
        "rank_7.json": b'{"loss": 1}',
        "metrics_rank_1.pkl": pickle.dumps(tmp_path),
        "slurm-12.out": b"",
        "._nccl_trace_rank_9": b"\0\5\26\7",
        "weights.zip": b"PK",
        "keys.ring": b"",
        "manifest.json": b'{"entries": []}',
        "errors_rank_9.json": b"[]",
        "config_5.json": b'{"entries": [1, 2]}',
    }
    for name, data in clutter.items():
        (tmp_path / name).write_bytes(data)
    diagnosis = nbflight.load(tmp_path).diagnose()
    assert (verdict(diagnosis), diagnosis.notes, diagnosis.world_size) == (MISSING, [], 4)
    assert verdict_of(*tmp_path.glob("*rank*")) == MISSING


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archives(form, tmp_path):
    archive = shutil.make_archive(
        tmp_path / "sent/dumps", form, save(tmp_path / "job", skipped(), "h{host}/rank_{}")
    )
    assert verdict_of(archive) == verdict_of(tmp_path / "sent") == MISSING


def test_dumps_that_were_each_compressed(tmp_path):
    assert (
        verdict_of(save(tmp_path, skipped(), "rank_{}.gz", lambda it: gzip.compress(pickle.dumps(it))))
        == MISSING
    )


def test_some_hosts_packed_their_dumps_and_others_did_not(tmp_path, capsys):
    dumps = skipped()
    shutil.make_archive(tmp_path / "job/host1", "gztar", save(tmp_path / "host1", {2: dumps.pop(2)}))
    assert "packed twice" in refusal(capsys, shutil.make_archive(tmp_path / "all", "zip", tmp_path / "job"))
    assert nbflight.load(save(tmp_path / "job", dumps)).job.notes == []


def test_a_copy_whose_name_ends_in_another_number(tmp_path):
    dumps = {rank: dump([entry(0, 1, time_created_ns=rank + 1)]) for rank in range(4)}
    save(save(tmp_path, dumps), {3: dumps[3]}, "nccl_trace_rank_{} 2")
    assert nbflight.load(tmp_path).diagnose().status == "healthy"


def test_another_pickle_does_not_stand_in_for_a_lost_dump(tmp_path):
    (save(tmp_path, skipped()) / "nccl_trace_rank_2").unlink()
    assert verdict_of(save(tmp_path, {2: tmp_path}, "rng_state_rank_{}.pkl")) == MISSING


def test_a_dump_left_over_from_an_earlier_run_is_pointed_out(tmp_path):
    earlier = [entry(i, i + 1, time_created_ns=BEGINNING_NS - 20 * 10**9 + i) for i in range(2)]
    (note,) = nbflight.load(save(tmp_path, skipped() | {1: dump(earlier)})).job.notes
    assert "rank 1 recorded came 20 s before" in note


@pytest.mark.parametrize("length", [0, 3, 400])
def test_a_half_written_dump_is_named_and_the_rest_analysed(length, tmp_path):
    os.truncate(save(tmp_path, skipped()) / "nccl_trace_rank_3", length)
    diagnosis = nbflight.load(tmp_path).diagnose()
    assert verdict(diagnosis) == MISSING
    assert "nccl_trace_rank_3 is half-written" in diagnosis.notes[0]


def test_empty_dumps_mean_that_the_recorder_was_off(tmp_path, capsys):
    save(tmp_path, {0: {"version": "2.4", "pg_config": {}}}, "r{}.json", lambda it: json.dumps(it).encode())
    assert main(["analyze", str(tmp_path)]) == 3
    assert "the recorder was off. Run again with TORCH_FR_BUFFER_SIZE" in capsys.readouterr().out


def test_two_jobs_are_told_apart_from_two_dumps_of_one(tmp_path, capsys):
    save(tmp_path / "twice", skipped())
    assert (
        verdict_of(save(tmp_path / "twice", dict.fromkeys(range(4), dump([entry(0, 1)])), "early_{}"))
        == MISSING
    )
    save(tmp_path / "twice", {0: dump([entry(0, 1, time_created_ns=5)])}, "other_{}")
    assert "two different jobs" in refusal(capsys, tmp_path / "twice")
    save(save(tmp_path / "stale", skipped(8)), skipped(4))
    assert "two different jobs" in refusal(capsys, tmp_path / "stale")


def test_input_that_holds_no_dump(tmp_path, capsys):
    assert "No such file" in refusal(capsys, tmp_path / "absent")
    assert "found no" in refusal(capsys, tmp_path)
    (tmp_path / "broken.zip").write_bytes(b"PK\3\4 and no more")
    assert "cannot read" in refusal(capsys, tmp_path / "broken.zip")
    assert "name it like" in refusal(capsys, save(tmp_path / "job", {0: skipped()[0]}, "flight.pkl"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("dumps.tar.zst", "unpack it"),
        ("3fa9c2d1/rank-0-71.ring", "give the folder that it is in"),
        ("rank_0", "neither JSON nor a pickle, and begins 'version https://git-lfs'"),
    ],
)
def test_a_file_that_is_not_read_has_its_cause_named(name, cause, tmp_path, capsys):
    assert cause in refusal(capsys, save(tmp_path, {0: b"version https://git-lfs"}, name, bytes))


def test_dumps_that_are_numbered_from_one(tmp_path, capsys):
    save(tmp_path, {rank + 1: document for rank, document in skipped().items()})
    assert "cannot be rank 4: name each dump by its global rank" in refusal(capsys, tmp_path)


def test_a_global_is_refused_and_nothing_is_run(tmp_path, capsys):
    witness = tmp_path / "witness"
    (save(tmp_path, skipped()) / "nccl_trace_rank_1").write_bytes(f"cos\nmkdir\n(V{witness}\ntR.".encode())
    assert "nccl_trace_rank_1 refers to the global os.mkdir" in refusal(capsys, tmp_path)
    ranks = f"__import__('os').mkdir({str(witness)!r})"
    save(tmp_path, {1: dump([entry(0, 1)], pg_config={"0": {"ranks": ranks}})})
    assert "damaged" in nbflight.load(tmp_path).job.notes[0]
    assert not witness.exists()


def doubling(depth, container=list):
    return reduce(lambda inner, _: container((inner, inner)), range(depth), 1)


OVERSIZED = {
    "deep JSON": lambda: b'{"entries": ' + b"[" * 200_000,
    "deep pickle": lambda: b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".",
    "huge memo": lambda: b"\x80\x02Nr\xff\xff\xff\x3f.",
    "endless hash": lambda: b"\x80\x02}" + pickle.dumps(doubling(60, tuple), 2)[2:-1] + b"Ns.",
    "doubling sizes": lambda: pickle.dumps(dump([entry(0, 1, input_sizes=doubling(28))])),
    "one entry many times": lambda: pickle.dumps(dump([entry(0, 1)] * 200_000)),
    "huge world": lambda: pickle.dumps(dump([], pg_config={"0": {"ranks": "[0, 2000000000]"}})),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_a_small_file_that_expands_enormously_is_refused(name, tmp_path, capsys):
    if name in ("huge memo", "endless hash") and sys.version_info >= (3, 14):
        pytest.skip("newer releases of Python load it at no cost")
    (save(tmp_path, skipped()) / "nccl_trace_rank_1").write_bytes(OVERSIZED[name]())
    assert "limit" in refusal(capsys, tmp_path)
    assert not [
        child for child in psutil.Process().children() if "pytorch_parser" in " ".join(child.cmdline())
    ]


def test_archives_that_expand_enormously_are_refused(tmp_path, capsys):
    zeros = bytes(40 << 20)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rank_0", zeros)
    with tarfile.open(tmp_path / "a.tgz", "w:gz", compresslevel=6) as archive:
        member = tarfile.TarInfo("unrelated")
        member.size = len(zeros)
        archive.addfile(member, io.BytesIO(zeros))
    (tmp_path / "rank_0.gz").write_bytes(gzip.compress(b"[" + zeros, 6))
    for path in tmp_path.iterdir():
        assert "expands to over" in refusal(capsys, path)


def test_damage_anywhere_gives_a_verdict_or_one_line(tmp_path):
    random = Random(0)
    odd = [None, -1, 2**70, 1.5, "x", [], {}, [[-3]], [None], True, 2**62, float("nan")]
    for round_ in range(12):
        dumps = skipped(24)
        for rank in random.sample(range(24), 12):
            entries = [dict(each) for each in dumps[rank]["entries"]]
            target = random.choice([*entries, dumps[rank]])
            dumps[rank]["entries"] = entries
            target[random.choice(list(target))] = random.choice(odd)
        try:
            recording = nbflight.load(save(tmp_path / str(round_), dumps))
        except nbflight.FlightError:
            continue
        assert describe(recording.diagnose())
        assert desync_report(recording)


def test_analyze_imports_no_torch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from nbflight.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "analyze", save(tmp_path, skipped()), "--desync"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 1, ended.stderr
    assert "rank 2: entered all_reduce #2, finished all_reduce #2" in ended.stdout
