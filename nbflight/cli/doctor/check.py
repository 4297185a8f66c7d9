"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class Check(NamedTuple):
    result: Literal["ok", "warn", "FAIL"]  # With a warning a job runs, but some feature does not work.
    subject: str
    text: str
    fix: str = ""
