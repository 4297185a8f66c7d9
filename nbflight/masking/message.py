"""An error's message, with only the words that are known to be harmless."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator

from nbflight.masking.words import HIDDEN, MAX_DIGITS, WORD, common_words, is_harmless_string
from nbflight.recording.backends import PEER_GONE, TIMED_OUT

_MIN_VALUE = 4  # Shorter strings, such as RANK's, are in every message by chance.
_MAX_PROSE_WORD = 16
_MAX_CHARACTERS = 4000
_OPENING = "([{<'\"`"
_CLOSING = ")]}>'\"`.,:;!?"
_DIGITS = rf"\d{{1,{MAX_DIGITS}}}"
_NUMBER = re.compile(rf"{_DIGITS}((x{_DIGITS})+|e\d{{0,3}}|[mun]?s|d|st|nd|rd|th)?|({_DIGITS})?[kmgt]i?b")
_FRACTION = re.compile(r"(?<=\d\.)\d{1,20}")
# URLs, and symbols amid letters, which is how common words are made into passwords.
_ODD = re.compile(r"://.|\w[@$%^&*+!#?~|\\]+\w|^[@$^&~]+\w|\w[@$^&*#~]+$")
_KEY = re.compile(r"""(?<=\[)(['"])((?:\\.|(?!\1)[^\\])*)\1(?=\])""")
_BUILD_FOLDERS = re.compile(r"(?<=\[)\S*/(?=gloo/transport/)")


def mask_message(text: str, known: Collection[str] = (), values: Iterable[str] = ()) -> str:
    """Hides each run of characters between spaces unless all its words are numbers, common or ``known``.

    ``values`` are strings that the program holds. They are hidden even if they are made of such words.
    """
    text = _BUILD_FOLDERS.sub("", text)
    is_held = bytearray(len(text))
    for start, end in _places_of(values, text):
        is_held[start:end] = b"\1" * (end - start)
    shown: list[str] = []
    for chunk in re.finditer(r"\S+", text):
        if chunk.end() > _MAX_CHARACTERS:
            return " ".join([*shown, HIDDEN])
        start = chunk.end() - len(chunk[0].lstrip(_OPENING))
        end = max(chunk.start() + len(chunk[0].rstrip(_CLOSING)), start)
        if not any(is_held[start:end]) and _is_harmless(text[start:end], known):
            shown.append(chunk[0])
        else:
            before, after = (
                "".join(text[at] for at in edge if not is_held[at])
                for edge in (range(chunk.start(), start), range(end, chunk.end()))
            )
            if shown and shown[-1].endswith(HIDDEN) and not before:
                shown[-1] += after
            else:
                shown.append(before + HIDDEN + after)
    return " ".join(shown)


def mask_keys(text: str) -> str:
    """Hides the key in a name such as ``calls['sk-9fJ2']``, unless it is made of common words."""
    return _KEY.sub(lambda key: key[0] if _is_harmless(key[2], ()) else f"'{HIDDEN}'", text)


def prose_words(text: str) -> Iterator[str]:
    """The words of a message that a programmer wrote. Those with digits or mixed case are left out."""
    for chunk in text.split():
        word = chunk.lstrip(_OPENING).rstrip(_CLOSING)
        is_short = len(word) <= _MAX_PROSE_WORD or not word.isascii()
        if word.isalpha() and is_short and word[1:] == word[1:].lower():
            yield word.lower()


def _is_harmless(chunk: str, known: Collection[str]) -> bool:
    words = WORD.findall(_FRACTION.sub("0", chunk.lower()))
    if not words:
        return len(chunk) < _MIN_VALUE
    common = common_words()
    return not _ODD.search(chunk) and all(
        word in common or word in known or _NUMBER.fullmatch(word) for word in words
    )


def _places_of(values: Iterable[str], text: str) -> Iterator[tuple[int, int]]:
    # The diagnosis tells a victim from a culprit by these phrases, whatever strings the program holds.
    needed = [found.span() for phrase in (PEER_GONE, TIMED_OUT) for found in phrase.finditer(text)]
    for value in {value.strip() for value in values}:
        if len(value) >= _MIN_VALUE and value in text and not is_harmless_string(value):
            for found in re.finditer(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", text):
                if not any(start <= found.start() and found.end() <= end for start, end in needed):
                    yield found.span()
