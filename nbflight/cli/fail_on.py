"""``--fail-on``, and the exit status that a diagnosis gives."""

from __future__ import annotations

import argparse

from nbflight.diagnosis.findings import DiagnosisJson

EPILOG = "Exit status: 0 healthy, 1 a fault, 2 input that cannot be used, 3 inconclusive."
_BY_STATUS = {"healthy": 0, "fault": 1, "inconclusive": 3}


def add_option(parser: argparse.ArgumentParser, summary: str = "with `warning`, a warning fails too") -> None:
    parser.add_argument("--fail-on", choices=("fault", "warning"), help=summary)


def exit_status(diagnosis: DiagnosisJson, fail_on: str | None) -> int:
    return 1 if fail_on == "warning" and diagnosis["findings"] else _BY_STATUS[diagnosis["status"]]
