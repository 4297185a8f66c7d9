import threading

from nbflight.diagnosis.findings import Diagnosis
from nbflight.monitor import diagnoser as module
from nbflight.monitor.diagnoser import Diagnoser
from nbflight.recording.collector.collector import Collector
from nbflight.recording.model import Job


def test_a_slow_diagnosis_leaves_the_lock_free_and_an_abort_discards_its_result(monkeypatch):
    began, go = threading.Event(), threading.Event()
    notes = iter(["from before the abort", "from after it"])

    def slow(recording):
        began.set()
        go.wait()
        return Diagnosis("inconclusive", 2, notes=[next(notes)])

    monkeypatch.setattr(module, "diagnose", slow)
    changed, published = threading.Condition(), []
    diagnoser = Diagnoser(Collector(Job(), 2, 16), changed)
    diagnoser.on_diagnosis = lambda: published.extend(diagnoser.diagnosis.notes)
    with changed:
        diagnoser.request_if_due()
    assert began.wait(60)

    with changed:
        diagnoser.forget()
        go.set()
        diagnoser.refresh(60)

    assert published == ["from after it"]
