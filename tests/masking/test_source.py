"""What is left of source lines."""

import ast
import random
import sysconfig
from pathlib import Path

import pytest

from nbflight.masking.source import mask_cell, mask_source, masked_line


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("login('alice', password=\"swordfish\")  # or swordfish2", 'login("***", password="***")'),
        ("comm.all_reduce(x.to('cuda:0'), y, \"max\")", None),
        ("loss = model(batch['labels'], sep=', ') * 0.12345678901234567", None),
        ("users['swordfish'], ['password']", 'users["***"], ["***"]'),
        ('get(f"https://{user["swordfish"]}:{{x}}@host", 3)', 'get(f"***", 3)'),
        ("unlock(0xDEADBEEFDEADBEEF, 4111111111111111, 1_000_000)", "unlock(***, ***, 1_000_000)"),
        ("edited = 'sword", 'edited = "***"'),
    ],
)
def test_a_line(line, shown):
    assert mask_source(line) == [shown or line]


def test_a_line_that_begins_inside_a_string(tmp_path):
    (tmp_path / "a.py").write_text('connect("""\npassword = swordfish\nswordfish""", wait())\n')
    assert [masked_line(str(tmp_path / "a.py"), n) for n in range(1, 5)] == [
        'connect("***"',
        "",
        ", wait())",
        "",
    ]


def test_a_file_that_is_not_python_shows_no_lines(tmp_path):
    (tmp_path / "job.yaml").write_text("password: swordfish {{ 1 / 0 }}\n")
    assert masked_line(str(tmp_path / "job.yaml"), 1) == ""


@pytest.mark.parametrize(
    "magic",
    [
        "%env TOKEN=swordfish",
        "env TOKEN=swordfish",
        "pip install git+https://swordfish@host/x",
        "  !login --token \\\n swordfish",
        "out = !curl -u me:swordfish",
        "%%bash\nTOKEN=swordfish",
    ],
)
def test_magics_take_text_without_quotes(magic):
    code = ["for step in range(3):", "    total -= x if a != b else y", "a if b else c", "import torch"]
    lines = mask_cell("\n".join(["%%ranks", *code, magic]))
    assert lines[:5] == ["%%ranks", *code]
    assert len(lines) == 6 + magic.count("\n")
    assert "swordfish" not in "".join(lines)


def test_no_way_to_write_a_string_shows_it_or_hides_the_code():
    chance = random.Random(1)
    pieces = ["swordfish", "#", "\\\\", "\\'", '\\"', "\\\n", " ", "{{", "}}", "{x}", "(", "'", '"', "\n"]
    checked = 0
    for _ in range(4000):
        quote = chance.choice(["'", '"', "'''", '"""'])
        content = "".join(chance.choices(pieces, k=chance.randint(0, 6)))
        text = (
            f"f({chance.choice(['', 'r', 'b', 'f', 'rf'])}{quote}{content}{quote}) # it's swordfish\nafter()"
        )
        try:
            compile(text, "", "exec")
        except SyntaxError:
            continue
        lines, checked = mask_source(text), checked + 1
        assert (len(lines), lines[-1]) == (text.count("\n") + 1, "after()"), text
        assert "swordfish" not in "".join(lines), text
    assert checked > 2000


def test_real_files_keep_their_calls_and_lose_their_strings():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for path in random.Random(1).sample(files, 25):
        text = path.read_text("utf-8")
        lines = mask_source(text)
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef):
                assert f"def {node.name}" in lines[node.lineno - 1], path
                sentence = (ast.get_docstring(node) or "").partition("\n")[0]
                assert not sentence.endswith(".") or not any(sentence in line for line in lines), path
