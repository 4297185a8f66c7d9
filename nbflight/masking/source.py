"""Source lines without their comments and string literals, and with their line numbers.

A whole file is scanned, because one line does not show whether it is inside a string.
"""

from __future__ import annotations

import keyword
import linecache
import re
from pathlib import PurePath

from nbflight.masking.words import HIDDEN, MAX_DIGITS, WORD, common_words, is_harmless_string

_MAX_FILES = 512
_STRING = re.compile(
    "|".join(
        [rf"{q * 3}[^{q}\\]*(?:(?:\\.|{q}(?!{q * 2}))[^{q}\\]*)*(?:{q * 3})?" for q in "\"'"]
        + [rf"{q}[^{q}\\\n]*(?:\\.[^{q}\\\n]*)*{q}?" for q in "\"'"]
    ),
    re.DOTALL,
)
_F_PREFIX = re.compile(r"(?<!\w)(?:[ft]r?|r[ft])\Z", re.IGNORECASE)
_IN_F_STRING = re.compile(r"""\\[^{}]|[{}'"]""")
_IN_PYTHON = re.compile(r"""#.*|['"]""")
_LONG_NUMBER = re.compile(rf"(?<![\w.])\d(?:_?[\da-fA-FxX]){{{MAX_DIGITS},}}\w*")
_KEYWORDS = "|".join([*keyword.kwlist, "match", "case", "type"])
_ARGUMENTS = r"(?:.*\\\n)*.*"
# IPython's own syntax takes text without quotes: a cell magic, a line magic, a command, and `env NAME=text`.
_IN_CELL = re.compile(
    rf"""#.*|['"]|^(?P<magic>[ \t]*%%(?!ranks\b)\w*)(?s:.*)"""
    rf"|^(?P<line>(?:[\w., \t]+=)?[ \t]*(?:%+\w*|!(?!=))|(?!(?:{_KEYWORDS})\b)\w+(?= +(?:-*\w|[/~$])))"
    rf"(?! +(?:{_KEYWORDS}) ){_ARGUMENTS}",
    re.MULTILINE,
)
_files: dict[str, tuple[list[str], list[str]]] = {}  # What linecache gave, and the same masked.


def masked_line(file: str, number: int) -> str:
    lines = masked_file(file)
    return lines[number - 1].strip() if 0 < number <= len(lines) else ""


def masked_file(file: str) -> list[str]:
    """Nothing if it is not Python. Frames can also point into templates."""
    lines = linecache.getlines(file)
    known, masked = _files.get(file, (None, []))
    if known is not lines:
        is_python = file.startswith("<") or PurePath(file).suffix in ("", ".py", ".pyx")
        masked = mask_source("\n".join(line.rstrip("\n") for line in lines)) if is_python else []
        if len(_files) >= _MAX_FILES:
            _files.clear()
        _files[file] = lines, masked
    return masked


def mask_cell(source: str) -> list[str]:
    """The lines of a cell as it was typed, with its magics."""
    return _mask("\n".join(source.splitlines()), _IN_CELL)


def mask_source(source: str) -> list[str]:
    return _mask(source, _IN_PYTHON)


def _mask(text: str, starts: re.Pattern[str]) -> list[str]:
    parts = []
    at = 0
    while found := starts.search(text, at):
        start, end = found.span()
        parts.append(_LONG_NUMBER.sub(HIDDEN, text[at:start]))
        if found.lastgroup:
            shown = found[found.lastgroup]
            shown += f" {HIDDEN}" * (shown != found[0].rstrip())
        elif found[0].startswith("#"):
            shown = ""
        else:
            end = _end_of_string(text, start)
            shown = _literal(text, start, end)
        parts.append(shown + "\n" * (text.count("\n", start, end) - shown.count("\n")))
        at = end
    parts.append(_LONG_NUMBER.sub(HIDDEN, text[at:]))
    return [line.rstrip() for line in "".join(parts).split("\n")]


def _literal(text: str, start: int, end: int) -> str:
    quote = text[start]
    content = text[start + 1 : end - 1]
    is_key = text[start - 1 : start] + text[end : end + 1] == "[]" and content.isidentifier()
    is_key = is_key and re.match(r"[\w\])]", text[start - 2 : start - 1]) is not None
    is_common_key = is_key and common_words().issuperset(WORD.findall(content.lower()))
    is_closed = end - start > 1 and text[end - 1] == quote
    return text[start:end] if is_closed and (is_common_key or is_harmless_string(content)) else f'"{HIDDEN}"'


def _end_of_string(text: str, start: int) -> int:
    if _F_PREFIX.search(text, max(start - 2, 0), start):
        return _end_of_f_string(text, start)
    found = _STRING.match(text, start)
    return found.end() if found else len(text)


def _end_of_f_string(text: str, start: int) -> int:
    """From Python 3.12 on, its fields can hold strings with the same quotes."""
    quote = text[start] * (3 if text.startswith(text[start] * 3, start) else 1)
    at = start + len(quote)
    depth = 0
    while found := _IN_F_STRING.search(text, at):
        at = found.end()
        if found[0] == "{" and not depth and text.startswith("{", at):
            at += 1
        elif found[0] in ("{", "}"):
            depth = max(depth + (1 if found[0] == "{" else -1), 0)
        elif depth and found[0] in ("'", '"'):
            at = _end_of_string(text, found.start())
        elif text.startswith(quote, found.start()):
            return found.start() + len(quote)
    return len(text)
