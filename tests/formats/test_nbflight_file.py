import gzip
import json
import zipfile
from pathlib import Path
from random import Random

import numpy as np
import pytest

import nbflight
from nbflight.cli import main
from nbflight.diagnosis.report import describe, desync_report
from nbflight.formats import nbflight_file
from nbflight.protocol.states import RankState
from nbflight.recording.model import Change, Frame, Group, Job, Mark, Rank, Signature
from tests.diagnosis.scene import NOW, Scene, ns, stack_at, verdict
from tests.diagnosis.simulation import FAULTS, Run, random_program, with_fault

# Written once by the first release. Never write it again: it stands for the files that users have.
SAMPLE = Path(__file__).parent / "version_1" / "every_field.nbflight"


def complete_recording():
    """It gives every field of format version 1 a value other than its default."""
    stack = (Frame("<cell 3>", 4, "<module>", "größe = 1 / 0"),)
    scene = Scene(2, "nccl", cell=3)
    group = scene.group([1, 0], "tp", epoch=1, generation=2)
    arguments = {"reduce_op": "sum", "root": 1, "peer": 0, "tag": 7, "members": (0, 1)}
    scene.done([0, 1], "all_to_all", batch=0, input_splits=(4, 4), output_splits=(4, 4), **arguments)
    recording = scene.open([0], group=group, stack=stack_at(6, cell=3)).mark("abort", 2, 1, 0).recording()
    recording.operations["gpu_ns"] = 5
    recording.job = Job("j", "train.ipynb", 1, "nbflight", ns(NOW), 2.5, "asked", ["A note."])
    recording.ranks[1] = Rank(
        *(
            1,
            True,
            "host",
            42,
            "torch 2.13",
            "cuda:1",
            RankState.RAISED,
            ns(80),
            "ZeroDivisionError: x",
            True,
        ),
        *(3, stack, (Frame("a.cpp", 1, "wait"),), {"größe": "int"}, ns(99), 6, 2**33, 2**36, 97),
    )
    recording.ranks[1].error_type = "ZeroDivisionError"
    recording.changes = [
        Change(ns(80), 1, RankState.RAISED, "ZeroDivisionError: x", 3, stack, "ZeroDivisionError")
    ]
    return recording


def assert_equal(one, other):
    for name, value in vars(one).items():
        assert (
            np.array_equal(value, vars(other)[name])
            if isinstance(value, np.ndarray)
            else value == vars(other)[name]
        ), name


def rewritten(path, change):
    with zipfile.ZipFile(SAMPLE) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["recording.json"])
    change(document, members)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (members | {"recording.json": json.dumps(document)}).items():
            archive.writestr(name, data)
    return path


def test_a_file_of_version_1_opens_whole():
    recording = nbflight.load(SAMPLE)
    assert_equal(recording, complete_recording())
    assert verdict(recording.diagnose()) == [("raised", [1])]
    kinds = recording.groups[0], recording.signatures[0], recording.marks[0]
    assert tuple(map(type, kinds)) == (Group, Signature, Mark)


def test_a_file_that_was_compressed_again(tmp_path):
    (tmp_path / "hang.nbflight.gz").write_bytes(gzip.compress(SAMPLE.read_bytes()))
    assert_equal(nbflight.load(tmp_path), nbflight.load(SAMPLE))


def test_random_recordings_come_back_equal(tmp_path):
    for seed in range(10):
        random = Random(seed)
        program, _ = with_fault(random, random_program(random), random.choice(FAULTS))
        recording = Run(program, random).play(random.randrange(300)).scene().recording()
        nbflight_file.write(recording, tmp_path / "any name")
        assert_equal(nbflight.load(tmp_path / "any name"), recording)


def test_what_a_later_release_adds_is_passed_over(tmp_path):
    def grow(document, members):
        document["new"] = document["ranks"][0]["new"] = document["stacks"][0][0]["new"] = [1]
        members["operations/new"] = b"123"

    assert_equal(nbflight.load(rewritten(tmp_path / "a.nbflight", grow)), complete_recording())


def test_what_a_file_lacks_gets_its_default(tmp_path):
    def shrink(document, members):
        del document["marks"], document["rows"]["progress"], document["changes"][0]["cell"]
        for name in [name for name in members if name.startswith("progress/")]:
            del members[name]
        del members["operations/gpu_ns"], members["operations/stack"]

    recording = nbflight.load(rewritten(tmp_path / "a.nbflight", shrink))
    assert (recording.marks, len(recording.progress), recording.changes[0].cell) == ([], 0, 0)
    assert recording.operations[["gpu_ns", "stack"]].tolist() == [(0, -1)] * 3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda document, _: document.update(version=nbflight_file.VERSION + 1), "upgrade nbflight"),
        (lambda document, _: document.update(signatures=[]), "signature is out of range"),
        (lambda document, _: document["rows"].update(operations=10**12), "over the limit"),
        (lambda document, _: document["job"].update(name=3), "expected str"),
        (lambda _, members: members.pop("operations/seq"), "lacks a part"),
        (lambda _, members: members.update(padding=bytes(40 << 20)), "expands to over"),
    ],
)
def test_a_bad_file_gets_one_clear_line(change, words, tmp_path):
    with pytest.raises(nbflight.FlightError, match=words):
        nbflight.load(rewritten(tmp_path / "a.nbflight", change))


def test_whatever_is_read_can_be_diagnosed(tmp_path):
    random, read = Random(0), 0

    def spoil(document, members):
        name = random.choice([name for name in members if "/" in name])
        data = bytearray(members[name])
        data[random.randrange(len(data))] = random.choice([0, 1, 2, 3, 127, 255])
        members[name] = bytes(data)
        record = random.choice(
            [
                document["job"],
                *(it for part in ("ranks", "groups", "signatures", "marks") for it in document[part]),
            ]
        )
        record[random.choice(list(record))] = random.choice(
            [0, -1, 2**62, "", "send", [], [0, 0], None, True]
        )

    for _ in range(200):
        try:
            recording = nbflight_file.read(rewritten(tmp_path / "a.nbflight", spoil))
        except nbflight.FlightError:
            continue
        read += bool(describe(recording.diagnose()) and desync_report(recording))
    assert read > 20


def test_a_failed_write_leaves_what_was_there(tmp_path):
    path, recording = tmp_path / "a.nbflight", complete_recording()
    nbflight_file.write(recording, path)
    recording.progress = np.zeros(1)
    with pytest.raises(IndexError):
        nbflight_file.write(recording, path)
    assert list(tmp_path.iterdir()) == [path]
    assert_equal(nbflight.load(path), complete_recording())
    with pytest.raises(nbflight.FlightError, match="cannot write"):
        nbflight_file.write(complete_recording(), path / "below a file")


def test_a_folder_gives_the_latest_jobs_first_failed_attempt_as_it_ended(tmp_path):
    hung, healthy = Scene(2).open([0]), Scene(2).done([0, 1])
    files = [
        ("old", 0, healthy, NOW),
        ("new", 0, hung, NOW + 1),
        ("new", 0, hung, NOW + 2),
        ("new", 1, healthy, NOW + 3),
    ]
    for index, (job, attempt, scene, now) in enumerate(files):
        recording = scene.recording(now)
        recording.job.id, recording.job.attempt = job, attempt
        nbflight_file.write(recording, tmp_path / f"{index}.nbflight")
    (tmp_path / "cut.nbflight").write_bytes(SAMPLE.read_bytes()[:300])
    job = nbflight.load(tmp_path).job
    assert (job.id, job.attempt, job.taken_ns) == ("new", 0, ns(NOW + 2))
    assert all(
        words in " ".join(job.notes) for words in ("2 attempts", "2.nbflight", "cut.nbflight is damaged")
    )


@pytest.mark.parametrize("form", ["html", "perfetto", "nbflight", "torch"])
def test_export(form, tmp_path):
    assert main(["export", str(SAMPLE), "--format", form, "--redact", "-o", str(tmp_path / "new/out")]) == 0
    assert (tmp_path / "new/out").stat().st_size
    if form == "nbflight":
        assert nbflight.load(tmp_path / "new/out").ranks[1].stack[0].source == ""


def test_export_never_overwrites_its_input(tmp_path):
    path = tmp_path / "a.nbflight"
    path.write_bytes(SAMPLE.read_bytes())
    assert main(["export", str(path), "--format", "html", "-o", str(path)]) == 2
    assert path.read_bytes() == SAMPLE.read_bytes()
