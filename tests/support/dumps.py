"""Real PyTorch dumps with known causes. NBFLIGHT_TEST_DUMPS names their folder; without it, tests skip."""

import json
import os
from pathlib import Path

import pytest

ROOT = os.environ.get("NBFLIGHT_TEST_DUMPS")
CASES = sorted(path.parent for path in Path(ROOT).glob("*/expected.json")) if ROOT else []
needs_dumps = pytest.mark.skipif(not CASES, reason="NBFLIGHT_TEST_DUMPS names no folder of dumps")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def case_named(name):
    return Path(ROOT, name)


def expected_of(case):
    return json.loads((case / "expected.json").read_text())


def is_right(report, expected):
    """``report`` is what ``nbflight analyze --json`` prints."""
    faults = [finding for finding in report["findings"] if finding["kind"] != "straggler"]
    culprits = sorted({rank for finding in faults for rank in finding["culprits"]})
    is_kind = expected["kind"] is None or [finding["kind"] for finding in faults[:1]] == [expected["kind"]]
    return report["status"] == expected["status"] and is_kind and culprits in expected["culprits_any_of"]
