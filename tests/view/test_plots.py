import numpy as np
import pytest

from nbflight import plots
from nbflight.recording.model import Frame, Job, Rank, Recording
from tests.support.browser import chromium, new_page
from tests.support.synthetic import synthetic_recording

FIGURES = [getattr(plots, name) for name in plots.__all__]
MARKUP = "<a href='#'>$a$ %{x} &lt;</a>"


def test_the_timeline_has_a_bar_for_each_operation():
    bars = {trace.name: trace for trace in plots.timeline(synthetic_recording(4, 40, "missing")).data}
    assert sum(len(trace.x) for trace in bars.values()) == 159
    assert np.rint(bars["not completed"].y).tolist() == [0, 1, 3]
    assert np.rint(bars["not completed"].x).tolist() == [12] * 3


def test_a_straggler_stands_out_and_its_cost_lands_on_the_line_that_waits():
    recording = synthetic_recording(4, 80, straggler=1)
    mean = plots.lateness(recording).data[0].y
    assert mean[1] > 5 * np.delete(mean, 1).max()
    transfer, waiting = plots.call_sites(recording).data
    assert "dist.broadcast" in waiting.hovertext[0]
    assert waiting.x[0] > 100 * transfer.x[0]
    assert (transfer.x + waiting.x).sum() == pytest.approx(recording.to_pandas().duration_s.sum() / 4)


def test_sizes_are_plotted_for_each_operation_and_size_of_group():
    recording = synthetic_recording(4, 80)
    durations, bandwidths = (
        {trace.name: trace for trace in figure(recording).data}
        for figure in (plots.duration, plots.bandwidth)
    )
    name = "reduce_scatter_tensor, group of 2"
    assert durations["all_reduce, group of 4"].x.tolist() == [4, 2**18, 2**24, 2**26]
    assert bandwidths[name].y[0] == pytest.approx(2**22 / 2 / durations[name].y[0] / 1e6, rel=0.05)


def test_a_large_recording_gives_small_figures_that_still_show_the_culprit():
    recording = synthetic_recording(1024, 40, "missing")
    assert max(len(figure(recording).to_json()) for figure in FIGURES) < 500_000
    (heatmap,) = plots.timeline(recording).data
    assert np.flatnonzero(heatmap.z[:, -2] < 50).tolist() == [512 // heatmap.dy]


@pytest.mark.parametrize("ranks", [1, 64])
@pytest.mark.parametrize("figure", FIGURES)
def test_an_empty_figure_says_why(figure, ranks):
    drawn = figure(Recording(Job(), [Rank(rank) for rank in range(ranks)]))
    assert drawn.layout.annotations[0].text.startswith("No operation")


@pytest.fixture
def page():
    with chromium() as browser, new_page(browser) as page:
        yield page


@pytest.mark.browser
def test_markup_in_a_dump_stays_text(page):
    recording = synthetic_recording(2, 8)
    recording.signatures = [call._replace(op=f"reduce{MARKUP}") for call in recording.signatures]
    recording.groups = [group._replace(description=MARKUP) for group in recording.groups]
    recording.stacks = [(Frame("train.py", 1, "step", MARKUP),)] * len(recording.stacks)
    figures = [plots.timeline, plots.duration, plots.bandwidth, plots.call_sites]
    pages = [
        each(recording).to_html(full_html=False, include_plotlyjs=each is figures[0]) for each in figures
    ]
    page.set_content("".join(pages))
    for index in range(len(figures)):
        plot = page.locator(".js-plotly-plot").nth(index)
        plot.locator(".legendtext").first.wait_for()
        assert MARKUP in plot.text_content()
        plot.evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 0, pointNumber: 0}])")
        assert MARKUP in plot.locator(".hovertext").text_content()
        assert plot.locator("svg a").count() == 0
