"""What may be shown of a program's text."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

HIDDEN = "***"
MAX_DIGITS = 12  # A longer number is more likely a key than a count.
WORD = re.compile(r"[^\W_]+")
# Strings that PyTorch takes as arguments, and those too short to hold a secret, such as separators.
_HARMLESS_STRING = re.compile(
    r"cpu|meta|(cuda|xpu)(:\d\d?)?|gloo|nccl|sum|mean|avg|max|min|prod|none|b?float(16|32|64)|int(8|32|64)"
    r"|CUDA|NCCL|train|eval|val|test|dp|tp|pp|env://|__main__|[rwa]b?|\W{0,2}"
)


def is_harmless_string(text: str) -> bool:
    return _HARMLESS_STRING.fullmatch(text) is not None


@cache
def common_words() -> frozenset[str]:
    """The words of Python's, PyTorch's and NCCL's errors, in lower case. scripts/error-words lists them."""
    return frozenset(Path(__file__).with_name("error_words.txt").read_text("ascii").split())
