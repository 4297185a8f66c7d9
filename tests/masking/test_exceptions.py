"""What is left of an exception's text and variables."""

import random
import string
import traceback

import pytest

from nbflight.masking.message import mask_message
from nbflight.rank.insight import exceptions
from nbflight.recording.backends import PEER_GONE, TIMED_OUT


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(source):
        (tmp_path / "train.py").write_text(source)
        with pytest.raises(Exception) as caught:  # noqa: PT011 - each source has its own.
            exec(compile(source, tmp_path / "train.py", "exec"), {})
        places = list(traceback.walk_tb(caught.tb))[:0:-1]
        return exceptions.describe(caught.value, places), *exceptions.summarise_locals(places)

    return run


@pytest.mark.parametrize(
    "text",
    [
        "mat1 and mat2 shapes cannot be multiplied (4x3 and 5x6)",
        "The size of tensor a (3) must match the size of tensor b (4) at non-singleton dimension 1",
        "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 79.11 GiB",
        "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!",
        "shape '[2, -1]' is invalid for input of size 7",
        "CUDA error: device-side assert triggered",
        "Expected to have finished reduction in the prior iteration before starting a new one.",
        "unsupported operand type(s) for +: 'int' and 'NoneType'",
        "[Errno 28] No space left on device",
        "loss is nan, was 0.123456789012345 or 1.5e-05",
    ],
)
def test_common_errors_are_shown_in_full(text):
    assert mask_message(text) == text


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("index = 1234\nraise ValueError(f'Kaboom: woeful sample {index}')", "Kaboom: woeful sample 1234"),
        ("assert 0, 'données manquantes'", "données manquantes"),
        ("modle.forward()", "name 'modle' is not defined"),
        ("class Yolo: pass\nYolo().fc3x", "'Yolo' object has no attribute 'fc3x'"),
        ("{}['labels']", "'labels'"),
        ("raise OSError('no login with hunter2 or SwordFish')", "no login with *** or ***"),
        ("raise OSError('cannot reach https://user:password@host/')", "cannot reach ***"),
        ("int('hsifdrows'[::-1])", "invalid literal for int() with base 10: '***'"),
        ("c = {'db': [b'empty stack']}\nraise OSError('wrong: ' + c['db'][0].decode())", "wrong: ***"),
        (
            "class C: pass\nc = C()\nc.a = 'memory!'\nraise OSError(f'{c.a} was refused')",
            "*** was refused",
        ),
        ("import os\nraise OSError('wrong: ' + os.environ['ANY'])", "wrong: ***"),
    ],
)
def test_a_programs_own_errors(report, monkeypatch, source, detail):
    monkeypatch.setenv("ANY", "default")
    assert report(source)[0].partition(": ")[2] == detail


def test_no_random_token_is_shown_in_any_surroundings():
    chance = random.Random(1)
    alphabets = [string.ascii_lowercase, "0123456789abcdef", string.ascii_letters + string.digits + "-_+/="]
    forms = ["{}", "token={}", "Bearer {}.", "https://me:{}@host", "{{'key': '{}'}}", "b'{}'", "/data/{}/x"]
    for _ in range(5000):
        token = "".join(chance.choices(chance.choice(alphabets), k=chance.randint(14, 60)))
        shown = mask_message(f"failed with {chance.choice(forms).format(token)} on rank 3")
        assert shown.endswith(" on rank 3")
        assert not any(token[at : at + 6] in shown for at in range(len(token) - 5)), shown


def test_a_victims_error_is_still_known_as_one():
    text = (
        "[/home/alice/b_17/third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 900ms"
    )
    shown = mask_message(text, values=["Timed", "transport", "/home/alice"])
    assert shown == "[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 900ms"
    assert PEER_GONE.search(shown)
    assert TIMED_OUT.search(shown)


def test_variables_give_lengths_and_digests_that_need_the_users_key(report, monkeypatch, tmp_path):
    monkeypatch.setenv("ANY", "482133")
    source = "def f(a, b, c, d, e, step): 1 / 0\nf('swordfish', b'sword', 2**200, 482133, 'cuda', 100_000)"
    _, shown, digests = report(source)
    assert shown == {
        "a": "str of 9",
        "b": "bytes of 5",
        "c": "int of 201 bits",
        "d": "int of 19 bits",
        "e": "'cuda'",
        "step": "100000",
    }
    assert report(source)[2] == digests
    (tmp_path / ".nbflight/key").unlink()
    assert report(source)[2]["a"].partition(":")[2] != digests["a"].partition(":")[2]
    monkeypatch.setenv("HOME", str(tmp_path / "absent"))
    assert report(source)[1:] == (shown, {})
