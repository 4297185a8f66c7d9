import dataclasses
import random

import pytest

from nbflight.cli import main
from nbflight.formats import nbflight_file
from nbflight.formats.redaction import redact, shareable_detail, without_folders
from nbflight.protocol.states import RankState
from nbflight.recording.model import Change, Frame, Mark
from nbflight.recording.user_code import is_user_frame, user_frame
from tests.support.synthetic import synthetic_recording

STACK = (
    Frame("/home/secret/env/lib/python3.11/site-packages/torch/distributed/c10d.py", 9, "wait", "secret()"),
    Frame("/home/secret/env/lib/python3.11/site-packages/lightning/loop.py", 8, "run", "secret()"),
    Frame("C:\\secret\\train.py", 41, "step", "token = 'secret'"),
    Frame("/home/secret/env/lib/python3.11/runpy.py", 7, "run_path", "secret()"),
)


@pytest.fixture
def recording():
    recording = synthetic_recording(4, 40, "missing")
    job, now = recording.job, recording.job.taken_ns
    job.id, job.name, job.reason, job.notes = "secret", "secret", "secret", ["secret is unreadable"]
    recording.stacks = [STACK] * len(recording.stacks)
    recording.marks.append(Mark(now, "dump", "Rank 2 is at `secret()`"))
    recording.changes += [
        Change(now, 0, RankState.UNREACHABLE, "secret is silent", stack=STACK),
        Change(now, 1, RankState.DEAD, "killed by SIGKILL on secret", returncode=-9),
        Change(now, 2, RankState.RAISED, "secret words first: KeyError", error_type="a secret"),
    ]
    for rank in recording.ranks:
        rank.host, rank.stack, rank.native_stack = f"secret-{rank.rank // 2}", STACK, STACK
    culprit = recording.ranks[2]
    culprit.state, culprit.detail, culprit.locals = (
        RankState.RAISED,
        "KeyError: 'secret'",
        {"secret": "secret"},
    )
    culprit.error_type = "KeyError"
    return recording


def everything_in(recording):
    return repr([getattr(recording, field.name) for field in dataclasses.fields(recording)])


def test_no_secret_is_left_and_the_original_is_untouched(recording):
    before = everything_in(recording)
    assert "secret" not in everything_in(redact(recording))
    assert everything_in(recording) == before


def test_what_explains_the_hang_is_kept(recording):
    shared = redact(recording)
    (finding,) = shared.diagnose().findings
    assert (finding.kind, finding.culprits) == ("raised", [2])
    assert [rank.host for rank in shared.ranks] == ["host-1", "host-1", "host-2", "host-2"]
    assert (shared.ranks[2].detail, shared.changes[-2].detail) == ("KeyError", "killed by SIGKILL")
    assert user_frame(shared.stacks[0]) == Frame("train.py", 41, "step")
    assert user_frame(shared.stacks[0][:2]).file == "site-packages/lightning/loop.py"


def test_export_redacts_on_request(recording, tmp_path):
    nbflight_file.write(recording, tmp_path / "hang.nbflight")
    command = ["export", str(tmp_path / "hang.nbflight"), "--format", "perfetto", "-o", str(tmp_path / "out")]
    for options, leaks in (([], True), (["--redact"], False)):
        assert main(command + options) == 0
        assert ("secret" in (tmp_path / "out").read_text()) == leaks


@pytest.mark.parametrize(
    ("path", "kept"),
    [
        ("/tmp/torchinductor_alice/ab/cabcd.py", "/torchinductor_/cabcd.py"),
        ("/home/alice/bin/train", "/bin/train"),
        ("/env/lib/python3.12/site-packages/alice/models/net.py", "site-packages/net.py"),
        ("/usr/lib/python3.12/alice/net.py", "lib/python3.12/net.py"),
        ("/home/zmq/alice/net.py", "zmq/net.py"),
        ("/src/alice/torch/distributed/fsdp/alice/api.py", "torch/distributed/fsdp/api.py"),
        ("/env/site-packages/torch/../../../alice/net.py", "site-packages/net.py"),
        ("<eval_with_key>.3 from /home/alice/net.py:12 in forward", "<eval_with_key>"),
        ("<cell 5>", "<cell 5>"),
    ],
)
def test_only_a_librarys_own_folders_are_kept(path, kept):
    assert without_folders(path) == kept


def test_no_path_keeps_a_folder_of_the_users_or_changes_hands():
    chance = random.Random(1)
    own = ["alice", "alice/work", "torchinductor_alice", "bin", "data", "zmq", "lib/python3.11", "torch/nn"]
    libraries = ["", "site-packages/alice/", "site-packages/torch/nn/modules/", "dist-packages/ray/train/"]
    for _ in range(2000):
        folders = "/".join(chance.choices(own, k=chance.randint(1, 5)))
        path = f"/{folders}/{chance.choice(libraries)}{chance.choice(['net.py', 'train', 'ops.cpp'])}"
        kept = without_folders(path)
        assert "alice" not in kept, path
        assert "work" not in kept, path
        assert is_user_frame(Frame(kept, 1, "")) == is_user_frame(Frame(path, 1, "")), path


def test_a_victim_is_still_known_as_one():
    detail = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.7]:1234"
    assert shareable_detail(RankState.RAISED, detail, "RuntimeError", None) == "RuntimeError: gloo/transport"
