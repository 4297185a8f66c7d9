"""The view itself, in the HTML export, which needs no server."""

import os
import re
from pathlib import Path

import pytest

from nbflight import load
from nbflight.protocol.states import RankState
from nbflight.recording.model import Job, Mark, Rank, Recording
from nbflight.recording.rewind import time_span
from nbflight.view import html
from tests.browser.hostile import MARKUP, check_every_pane, hostile_recording
from tests.support.synthetic import synthetic_recording
from tests.support.waiting import wait_for

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser
FIRST_TRACK_Y = 50
PIXELS = "canvas => canvas.toDataURL()"


@pytest.fixture
def show(page, tmp_path):
    def show(recording):
        html.write(recording, tmp_path / "view.html")
        page.goto((tmp_path / "view.html").as_uri())
        expect(page.locator(".nbf-badge")).to_be_visible()
        return page.locator(".nbf-view")

    return show


def settled(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.locator("canvas").evaluate(PIXELS)


def test_the_verdict_leads_to_its_evidence_and_the_page_asks_for_nothing(page, show):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    view = show(synthetic_recording(4, 48, "missing"))
    expect(view.locator(".nbf-card")).to_have_text(
        [
            re.compile(text)
            for text in ("waiting in all_reduce #30 for 12.0 s", "◷", "▲ culprit", "GPU 31.0 / 80.0")
        ]
    )
    view.get_by_role("button", name="Rank 2 has not called all_reduce #30").click()
    rows = view.locator(".nbf-details tr")
    expect(rows.nth(1)).to_contain_text("all_reduce(float32[1], sum)cell 3, line 16")
    expect(rows.nth(3)).to_contain_text("not calledis at cell 3, line 3 batch = next(loader)")
    expect(view.locator(".nbf-details .nbf-stack")).to_contain_text("dist.all_reduce(total_loss)")
    expect(page.locator("pre")).to_be_hidden()
    assert [url for url in requests if not url.startswith(("blob:", "data:"))] == [page.url]


def test_an_operation_narrower_than_a_pixel_can_be_picked_and_lights_up_its_partners(page, show):
    recording = synthetic_recording(2, 1)
    recording.job.taken_ns += 1000 * 10**9
    view = show(recording)
    canvas = view.locator("canvas")
    partner = "canvas => canvas.getContext('2d').getImageData(0, 68, canvas.width, 22).data.join()"
    before = canvas.evaluate(partner)
    left = next(
        x for x in range(60, 200, 5) if canvas.hover(position={"x": x, "y": 50}) or tooltip_shows(view)
    )
    expect(view.get_by_role("tooltip")).to_contain_text("broadcast #1 on rank 0")
    canvas.click(position={"x": left, "y": FIRST_TRACK_Y})
    expect(view.locator(".nbf-details header")).to_contain_text("broadcast #1")
    assert canvas.evaluate(partner) != before


def tooltip_shows(view):
    return view.get_by_role("tooltip").is_visible()


def test_waiting_is_told_from_transfer(page, show):
    recording = synthetic_recording(2, 1)
    start = int(recording.operations["issued_ns"].min())
    recording.operations["issued_ns"] = recording.operations["started_ns"] = [start, start + 30_000_000]
    recording.operations["ended_ns"] = recording.job.taken_ns = start + 60_000_000
    view = show(recording)
    colours = """(canvas, x) =>
        new Set(new Uint32Array(canvas.getContext('2d').getImageData(x, 45, 6, 1).data.buffer)).size"""
    assert [view.locator("canvas").evaluate(colours, x) for x in (400, 1130)] == [
        2,
        1,
    ]  # Hatched, then solid.
    view.locator("canvas").press("ArrowLeft")
    expect(view.locator(".nbf-details td:nth-child(6)")).to_have_text(["30 ms", "0"])
    expect(view.locator(".nbf-details td:nth-child(7)")).to_have_text(["30 ms", "30 ms"])


def test_overlapping_operations_have_tracks_of_their_own(show):
    view = show(synthetic_recording(4, 8, "deadlock"))
    names = set()
    for y in range(45, 90, 10):
        view.locator("canvas").hover(position={"x": 600, "y": y})
        names.add(view.get_by_role("tooltip").locator("div").first.inner_text())
    assert names == {f"all_reduce #4 on rank 0, {group}" for group in ("the world group [0-3]", "tp [0, 1]")}


def test_the_keyboard_selects_zooms_and_pans(page, show):
    view = show(synthetic_recording(4, 48))
    canvas, header, span = (view.locator(part) for part in ("canvas", ".nbf-details header", ".nbf-span"))
    whole, whole_span = settled(page), span.inner_text()
    canvas.press("ArrowLeft")
    expect(header).to_contain_text("all_reduce #30")
    canvas.press("ArrowLeft")
    expect(header).to_contain_text("all_reduce #29")
    canvas.press("ArrowDown")
    expect(view.locator(".nbf-details")).to_contain_text("Call stack on rank 1")
    canvas.press("w")
    expect(span).not_to_have_text(whole_span)
    zoomed = settled(page)
    canvas.press("a")
    assert settled(page) != zoomed
    canvas.press("Escape")
    canvas.press("0")
    expect(header).to_be_hidden()
    assert settled(page) == whole


def test_the_mouse_zooms_and_pans(page, show):
    view = show(synthetic_recording(4, 48))
    span = view.locator(".nbf-span")
    whole_span = span.inner_text()
    view.locator("canvas").hover()
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(span).not_to_have_text(whole_span)
    zoomed = settled(page)
    page.mouse.down()
    page.mouse.move(300, view.locator("canvas").bounding_box()["y"] + FIRST_TRACK_Y, steps=3)
    page.mouse.up()
    assert settled(page) != zoomed
    expect(view.locator(".nbf-details")).to_be_hidden()  # A drag is no click.
    view.get_by_role("button", name="Fit").click()
    expect(span).to_have_text(whole_span)


def test_each_rank_shows_its_own_trouble_and_marks_explain_themselves(show):
    recording = synthetic_recording(4, 16)
    taken_ns = recording.job.taken_ns = recording.job.taken_ns + 3 * 10**9
    states = RankState.GIL, RankState.STOPPED, RankState.DEAD, RankState.IDLE
    for rank, state in zip(recording.ranks, states, strict=True):
        rank.state, rank.since_ns, rank.heartbeat_ns = state, taken_ns - 2 * 10**9, taken_ns - 2 * 10**9
    recording.marks.append(Mark(taken_ns, "dump", "a timeout"))
    view = show(recording)
    expect(view.locator(".nbf-card .nbf-line")).to_have_text(
        ["GIL held for 2.0 s", "suspended for 2.0 s", "dead", "idle"]
    )
    expect(view.locator(".nbf-heartbeat[data-late]").first).to_contain_text("2.0 s")
    canvas = view.locator("canvas")
    canvas.hover(position={"x": canvas.bounding_box()["width"] - 15, "y": 30})
    expect(view.get_by_role("tooltip")).to_have_text("dump: a timeout")


def test_what_is_not_recorded_is_flagged_and_never_called_healthy(show):
    recording = synthetic_recording(4, 16)
    first, last = time_span(recording)
    limits = [("unabortable", "group 1", 1), ("limit_ended", "", 1), ("unrecorded", "symmetric memory", 2)]
    for quarter, limit in enumerate(limits, 1):
        recording.marks.append(Mark(first + (last - first) * quarter // 4, *limit, rank=2))
    recording.marks.sort()
    view = show(recording)
    expect(view.locator(".nbf-badge")).to_have_text("? Inconclusive")
    expect(view.locator(".nbf-verdict")).to_contain_text("On rank 2, symmetric memory is not recorded")

    canvas, descriptions = view.locator("canvas"), set()
    for x in range(60, int(canvas.bounding_box()["width"]), 40):
        canvas.hover(position={"x": x, "y": 30})
        descriptions.update(view.get_by_role("tooltip").locator("div").all_inner_texts())
    assert {text for text in descriptions if text.startswith("On rank 2")} == {
        "On rank 2, Abort may not be able to free or rebuild group 1.",
        "On rank 2, group 1 no longer limits recording or Abort.",
        "On rank 2, symmetric memory is not recorded. A hang there is not seen.",
    }


def test_filters_narrow_the_ranks_and_operations(show):
    view = show(synthetic_recording(4, 48))
    view.get_by_label("Filter by rank").fill("1, 3")
    expect(view.locator(".nbf-card b")).to_have_text(["Rank 1", "Rank 3"])
    view.get_by_label("Filter by group").select_option(label="tp [2, 3]")
    view.get_by_label("Filter by operation").select_option("all_gather_into_tensor")
    view.locator("canvas").press("ArrowLeft")
    expect(view.locator(".nbf-details header")).to_contain_text("all_gather_into_tensor #16on tp [2, 3]")
    view.get_by_label("Filter by rank").fill("one")
    expect(view.get_by_label("Filter by rank")).to_have_attribute("aria-invalid", "true")


@pytest.mark.parametrize(
    ("fault", "text"), [("missing", "✕ not called"), ("mismatch", "≠ all_reducef32[2], sum")]
)
def test_the_sequence_mode_shows_the_odd_one_out(show, fault, text):
    view = show(synthetic_recording(4, 48, fault))
    view.get_by_role("tab", name="Sequence").click()
    odd = view.locator(".nbf-cell[data-look=odd], .nbf-cell[data-look=missing]")
    expect(odd).to_have_text([text])
    expect(view.get_by_role("row").nth(3)).to_contain_text(text)
    view.get_by_role("button", name="Earlier").click()
    expect(odd).to_have_count(0)


def test_a_large_job_is_folded_in_every_mode(show):
    view = show(synthetic_recording(1024, 16, "deadlock"))
    expect(view.locator(".nbf-ranks b")).to_have_text(["Rank 512", "1,023 ranks"])
    assert view.locator("canvas").bounding_box()["height"] < 200
    view.get_by_role("button", name="Unfold ranks").click()
    expect(view.locator("canvas")).to_have_attribute("height", re.compile(r"^1\d\d\d$"))
    view.get_by_role("tab", name="Waits").click()
    expect(view.locator(".nbf-graph b")).to_have_text(["1,016 ranks", "Ranks 513-519", "Rank 512"])
    expect(view.locator(".nbf-edge")).to_have_count(3)
    view.get_by_role("tab", name="Stacks").click()
    expect(view.locator(".nbf-place-block b")).to_have_text(["Rank 512", "Ranks 0-511, 513-1023"])


def test_the_scrubber_and_play_show_how_things_stood(show):
    view = show(synthetic_recording(4, 48, "missing"))
    view.get_by_label("Time", exact=True).fill("200")
    expect(view.locator(".nbf-summary")).to_contain_text(
        "Ranks 0, 1, 3 wait for rank 2 in all_reduce #30 (2.0 s)"
    )
    view.get_by_label("Time", exact=True).fill("0")
    expect(view.locator(".nbf-card[data-role=waiting]")).to_have_count(0)
    view.get_by_label("Time", exact=True).fill("900")
    expect(view.locator(".nbf-summary")).to_contain_text("Rank 2 has not called")
    view.get_by_role("button", name="Play").click()
    expect(view.locator(".nbf-clock")).to_have_text("12.3 s of 12.3 s")
    expect(view.get_by_role("button", name="Play")).to_be_visible()


def test_it_follows_the_theme_and_fits_a_narrow_window(page, show):
    view = show(synthetic_recording(4, 48, "deadlock"))
    light = settled(page)
    page.emulate_media(color_scheme="dark")
    expect(view).to_have_css("background-color", "rgb(21, 24, 28)")
    assert settled(page) != light
    page.set_viewport_size({"width": 360, "height": 800})
    view.locator("button.nbf-summary").click()
    for tab in ("Timeline", "Sequence", "Waits", "Stacks"):
        view.get_by_role("tab", name=tab).click()
        settled(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, tab


def test_the_timeline_follows_a_theme_that_changes_while_the_page_is_hidden(page, show):
    """JupyterLab hides the page for that, and shows it again within the next frame."""
    show(synthetic_recording(4, 48, "deadlock"))
    light = settled(page)
    page.evaluate(
        """async () => {
            document.body.style.display = "none";
            document.body.dataset.jpThemeLight = "false";
            await null;
            requestAnimationFrame(() => { document.body.style.display = ""; });
        }"""
    )
    wait_for(lambda: settled(page) != light, "a dark timeline", 20)


def test_markup_in_a_recording_stays_text(page, show):
    check_every_pane(show(hostile_recording()), expect)
    assert page.title().startswith(MARKUP)


@pytest.mark.parametrize("ranks", [[], [Rank(0, recorded=False)]])
def test_an_empty_recording_shows_in_every_mode(show, ranks):
    view = show(Recording(Job(), ranks))
    expect(view.locator(".nbf-badge")).to_contain_text("Inconclusive")
    for tab in ("Sequence", "Waits", "Stacks", "Timeline"):
        view.get_by_role("tab", name=tab).click()
        expect(view.get_by_role("tab", name=tab)).to_have_attribute("aria-selected", "true")


@pytest.mark.skipif("NBFLIGHT_TEST_DUMPS" not in os.environ, reason="needs PyTorch's dumps")
@pytest.mark.parametrize("case", ["nccl-skipped-4", "gloo-skipped-4"])
def test_pytorch_dumps_can_be_scrubbed(show, case):
    view = show(load(Path(os.environ["NBFLIGHT_TEST_DUMPS"]) / case))
    view.get_by_role("button", name="never called").click()
    expect(view.locator(".nbf-details")).to_contain_text("not called")
    view.get_by_label("Time", exact=True).fill("10")
    expect(view.locator(".nbf-verdict")).not_to_have_attribute("data-tone", "fault")
