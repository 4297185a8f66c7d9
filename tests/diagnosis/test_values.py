"""The rules about values, on made-up fingerprints: long histories, and files that no rank would write."""

import json
import random
from functools import partial

import pytest

from nbflight.formats import nbflight_file
from nbflight.protocol.checks import CHECKS
from nbflight.recording.collector.values import ValueHistory
from nbflight.recording.model import Job, Rank, Recording
from nbflight.recording.values import NO_LINE, Batch, Feed, Key, Loop, Model, Pass, Spot, Step, Values

LINE = ("train.py", 7, "main", "optimizer.step()")


def step(number, is_odd):
    digest = f"{number:07x}{is_odd:d}"
    parts = {"whole": digest, "weights": f"abcd{digest[-4:]}"} if number % 16 == 0 or number == 1 else {}
    return Step(number, number * 1000, 0, number, digest, "", (0.1 + is_odd,), number, "reduced", **parts)


def recording_of(values):
    ranks = [Rank(rank, values=each) for rank, each in enumerate(values)]
    return Recording(Job(taken_ns=10**12), ranks, parameters={"names": ("frozen", "head")})


@pytest.mark.parametrize("seed", range(5))
def test_the_step_at_which_replicas_parted_outlasts_a_long_job(seed):
    choose = random.Random(seed)
    odd, last_equal = choose.randrange(3), choose.randrange(20, 3000)
    history, values, said = ValueHistory(3), [None] * 3, set()
    for end in range(64, 6000, 64):
        for rank in range(3):
            steps = [step(it, rank == odd and it > last_equal) for it in range(max(end - 100, 1), end - rank)]
            model = Model("key", "names", "model", "ddp", (0, 1, 2), LINE, NO_LINE, 0, False, False, steps)
            values[rank] = history.merge(
                values[rank], json.loads(json.dumps(Values(CHECKS, models=[model]))), 0
            )
        for finding in recording_of(values).diagnose().findings:
            history.pin(finding.since_ns)
            said.add((finding.kind, *finding.culprits, finding.step, finding.details[-1]))
    assert said == {("diverged", odd, last_equal, "They differ in `head`.")}
    assert len(values[0].models[0].steps) <= 512
    assert not {row.sample for row in values[0].models[0].steps} & {row.sample for row in steps}


@pytest.mark.parametrize("passes", [5, 6, 7, 16, 17, 24, 40])
def test_a_skipped_step_is_named_however_far_the_job_has_come(passes):
    def values(skips):
        counts = [it for it in range(1, passes + 1) if not (skips and it == 5)]
        steps = [step(at, skips and at > 5)._replace(passes=it, rates=()) for at, it in enumerate(counts, 1)]
        model = Model("key", "names", "model", "ddp", (0, 1, 2), LINE, NO_LINE, passes, False, False, steps)
        return Values(CHECKS, models=(model,))

    (finding,) = recording_of([values(False), values(True), values(False)]).diagnose().findings
    assert (finding.kind, finding.culprits, finding.step) == ("diverged", [1], 5)
    assert "skipped an optimizer step" in finding.details[0]


def any_values(choose):
    def some(make, most=3):
        return tuple(make() for _ in range(choose.randrange(most + 1)))

    def pick(*options):
        return choose.choice(options)

    def number():
        return pick(-1, 0, 1, 1, 2, 2, 3)

    def text():
        return pick("", "a", "a", "abcd", "abcdefgh", "0000")

    flag = partial(pick, False, True)
    line = partial(pick, LINE, NO_LINE)

    def counts():
        return {pick("a", "b", "c>1"): number() for _ in range(2)}

    def ranks():
        return pick((), (0,), (0, 1), (0, 1), (0, 1), (1, 1))

    def any_step():
        sync = pick("reduced", "local", "bypassed")
        fields = text(), text(), some(choose.random, 1), number(), sync, text(), text(), text()
        return Step(number(), 5, 0, number(), *fields)

    def spot():
        stage = pick("batch", "activations", "loss", "gradients", "weights")
        batch = pick(None, Batch(line(), number(), number(), some(number), number(), flag()))
        place = text(), line(), counts(), counts(), counts(), some(text), number(), number(), batch
        return Spot(pick("", "", "a"), 5, number(), number(), stage, flag(), *place, flag(), flag())

    def model():
        kind = pick("ddp", "mesh", "plain")
        return Model(
            "key", text(), text(), kind, ranks(), line(), line(), number(), flag(), flag(), some(any_step, 9)
        )

    def feed():
        passes = some(
            lambda: Pass(number(), 5, number(), pick(None, 0.0, 1.0), flag(), text(), flag(), flag()), 9
        )
        return Feed("key", ranks(), 0, line(), pick("", "map", "stream"), flag(), number(), passes)

    def loop():
        keys = some(lambda: Key(number(), 5, text(), text(), flag()), 9)
        return Loop("key", ranks(), 0, line(), line(), text(), keys)

    return Values(CHECKS, "", pick(None, counts()), some(feed), some(model), some(spot), some(loop))


def test_any_fingerprints_get_a_verdict_and_survive_a_file(tmp_path):
    kinds = set()
    for seed in range(1500):
        choose = random.Random(seed)
        recording = recording_of([any_values(choose), any_values(choose)])
        diagnosis = recording.diagnose()
        assert diagnosis.status != "fault"
        kinds.update(finding.kind for finding in diagnosis.findings)
        if seed < 20:
            nbflight_file.write(recording, tmp_path / "job.nbflight")
            assert nbflight_file.read(tmp_path / "job.nbflight").ranks == recording.ranks
    assert kinds == set(CHECKS)
