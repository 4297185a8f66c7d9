"""A recording with markup wherever there can be text."""

from dataclasses import replace

from nbflight.protocol.states import RankState
from nbflight.recording.model import Frame, Mark
from tests.support.synthetic import START_NS, synthetic_recording

MARKUP = '"></script></pre><img src=x class=injected onerror=document.title=1>'
NAME = MARKUP.replace("/", "")  # What a file can be called.


def hostile_recording():
    recording = synthetic_recording(4, 16, "missing")
    stack = (Frame(NAME, 1, MARKUP, MARKUP),)
    recording.job = replace(recording.job, name=MARKUP, reason=MARKUP, notes=[MARKUP])
    recording.groups = [
        group._replace(name=group.name + MARKUP, description=MARKUP) for group in recording.groups
    ]
    recording.signatures = [call._replace(op=MARKUP, input_dtypes=(MARKUP,)) for call in recording.signatures]
    recording.stacks = [stack for _ in recording.stacks]
    recording.marks.insert(0, Mark(START_NS, MARKUP, MARKUP))
    for rank in recording.ranks:
        rank.host = rank.library = rank.device = MARKUP
        rank.stack = rank.native_stack = stack
    culprit = recording.ranks[2]
    culprit.state, culprit.detail, culprit.locals = RankState.RAISED, MARKUP, {MARKUP: MARKUP}
    return recording


def check_every_pane(view, expect):
    expect(view.locator(".nbf-verdict")).to_contain_text(MARKUP)
    view.locator("button.nbf-summary").click()
    expect(view.locator(".nbf-details")).to_contain_text(MARKUP)
    view.locator("canvas").hover(position={"x": 400, "y": 50})
    expect(view.get_by_role("tooltip")).to_contain_text(MARKUP)
    for tab in ("Sequence", "Waits", "Stacks"):
        view.get_by_role("tab", name=tab).click()
        expect(view.locator(".nbf-pane")).to_contain_text(MARKUP)
        assert view.page.locator(".injected").count() == 0
