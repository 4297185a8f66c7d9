import textwrap

import nbflight
from tests.support.scripts import START, Scripts
from tests.support.waiting import wait_for


def test_crossed_keys_whose_calls_differ_are_a_mismatch_and_nothing_else(tmp_path):
    code = """
        totals = {"loss": torch.ones(4), "count": torch.ones(4, dtype=torch.int32)}
        names = sorted(totals, reverse=rank == 1)
        for name in names:
            dist.all_reduce(totals[name])
        time.sleep(600)
    """
    variables = {"NBFLIGHT_CHECK_VALUES": "1", "NBFLIGHT_ON_FAULT": "report"}
    with Scripts(tmp_path, START + textwrap.dedent(code), 3, **variables) as job:

        def with_all_keys():
            recording = nbflight.load(job.monitor().dump())
            keys = [loop.keys for rank in recording.ranks if rank.values for loop in rank.values.loops]
            return sum(map(len, keys)) == 6 and len(recording.operations) == 12 and recording

        findings = wait_for(with_all_keys, "each rank's keys").diagnose().findings
    assert [(each.kind, each.culprits) for each in findings] == [("mismatch", [1])]
