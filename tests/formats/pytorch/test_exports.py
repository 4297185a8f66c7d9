"""Replay, redaction and analysis on real dumps, whose times and groups have holes."""

import json

import nbflight
from nbflight import plots
from nbflight.formats import perfetto
from nbflight.formats.redaction import redact
from nbflight.recording.rewind import rewind, time_span
from tests.support.dumps import each_case, expected_of, is_right, needs_dumps

pytestmark = needs_dumps


@each_case
def test_the_past_blames_nobody_who_is_innocent_in_the_end(case):
    recording = nbflight.load(case)
    culprits = {rank for ranks in expected_of(case)["culprits_any_of"] for rank in ranks}
    first, last = time_span(recording)
    for step in range(12):
        findings = rewind(recording, first + (last - first) * step // 12).diagnose().findings
        assert {rank for each in findings if each.kind != "straggler" for rank in each.culprits} <= culprits


@each_case
def test_a_redacted_dump_has_the_same_verdict_and_every_operation(case, tmp_path):
    recording = redact(nbflight.load(case))
    assert is_right(recording.diagnose().to_dict(), expected_of(case))
    perfetto.write(recording, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    bars = sum(len(trace.x) for trace in plots.timeline(recording).data)
    slices = sum("seq" in event["args"] for event in events)
    assert bars == slices == len(recording.to_pandas()) == len(recording.operations)
