import pytest

from nbflight.protocol.abort import AbortStep, RankPhase


def test_a_rank_cannot_cut_before_it_has_held():
    assert RankPhase.NONE.to(RankPhase.HOLDING).to(RankPhase.HELD).to(RankPhase.CUT) is RankPhase.CUT
    with pytest.raises(ValueError, match="from HOLDING to CUT"):
        RankPhase.HOLDING.to(RankPhase.CUT)


@pytest.mark.parametrize("step", AbortStep)
def test_nothing_follows_the_end(step):
    with pytest.raises(ValueError, match="from DONE"):
        AbortStep.DONE.to(step)
