"""Plotly figures of a recording. docs/analysis.md says how to read each one.

A large recording is summarised before it reaches the browser, so a figure's size has a bound.
"""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np
import plotly.graph_objects as go
from plotly.basedatatypes import BaseTraceType

from nbflight.protocol.states import OpState
from nbflight.recording.labels import group_label, place_with_source
from nbflight.recording.measures import assign_tracks, extents, measure
from nbflight.recording.model import Recording, Table
from nbflight.recording.rewind import time_span
from nbflight.recording.user_code import user_frame
from nbflight.text.escaping import printable
from nbflight.text.phrases import shorten

__all__ = ["bandwidth", "call_sites", "duration", "lateness", "timeline"]

_MAX_BARS = 5000
_MAX_BAR_RANKS = 32
_MAX_TRACKS = 3
_MAX_ROWS = 256
_COLUMNS = 400
_MAX_NAMES = 7
_MAX_SITES = 15
_SIZES_PER_DOUBLING = 4
_BLUE = "#0072b2"
_ORANGE = "#e69f00"
_RED = "#c62828"
_COLOURS = (_BLUE, _ORANGE, "#009e73", "#cc79a7", "#56b4e9", "#7e57c2", "#8c6d31", "#607d8b")
_UNTIMED = "No operation with a known duration on all of its ranks"


def timeline(recording: Recording) -> go.Figure:
    """A bar for each operation or, for a large recording, how much of each moment a rank spent in them."""
    operations = recording.operations
    first_ns, last_ns = time_span(recording)
    begin, end = (np.maximum(times - first_ns, 0) / 1e9 for times in extents(recording, last_ns))
    summarised = len(operations) > _MAX_BARS or recording.world_size > _MAX_BAR_RANKS
    if summarised:
        traces = [_occupancy(recording, begin, end)] if len(operations) else []
    else:
        traces = list(_bars(recording, begin, end))
    figure = _figure("Timeline", traces, "No operation was recorded", "Seconds", "Rank")
    figure.update_layout(barmode="overlay", height=min(max(180 + 56 * recording.world_size, 320), 720))
    figure.update_xaxes(rangemode="nonnegative")
    if traces and not summarised:
        band = {"xref": "paper", "x0": 0, "x1": 1, "layer": "below", "fillcolor": "#f1f4f7", "line_width": 0}
        figure.update_layout(
            shapes=[{"y0": y - 0.5, "y1": y + 0.5, **band} for y in range(0, recording.world_size, 2)]
        )
    return figure.update_yaxes(range=[recording.world_size - 0.5, -0.5], **_rank_axis(recording))


def lateness(recording: Recording) -> go.Figure:
    """How long after the first of its peers each rank arrives at an operation."""
    late_ms = measure(recording).late_s * 1000
    ranks, (high,), mean = _summarise(recording.operations["rank"], late_ms, (0.95,))
    hover = "rank %{x}: %{y:.3~f} ms"
    traces = [
        go.Bar(x=ranks, y=mean, name="mean", marker={"color": _BLUE, "line_width": 0}),
        go.Scatter(
            x=ranks,
            y=high,
            name="95th percentile",
            mode="markers",
            marker={"color": _ORANGE, "symbol": "diamond"},
        ),
    ]
    empty = "No operation that all of its ranks have reached"
    figure = _figure(
        "Lateness by rank", traces if len(ranks) else [], empty, "Rank", "Milliseconds after the first"
    )
    figure.update_traces(hovertemplate=hover)
    figure.update_traces(marker_size=9 if len(ranks) <= _MAX_BAR_RANKS else 4, selector={"type": "scatter"})
    return figure.update_xaxes(**_rank_axis(recording)).update_yaxes(rangemode="tozero")


def duration(recording: Recording) -> go.Figure:
    """Transfer time against message size, without the time spent waiting for peers."""
    measures = measure(recording)
    return _by_size(recording, measures.size_bytes, measures.transfer_s * 1000, "Duration", "ms")


def bandwidth(recording: Recording) -> go.Figure:
    """Bus bandwidth against message size, comparable with the figures of nccl-tests."""
    measures = measure(recording)
    return _by_size(recording, measures.size_bytes, measures.bus_bytes_per_s / 1e9, "Bus bandwidth", "GB/s")


def call_sites(recording: Recording) -> go.Figure:
    """The lines of the user's code whose operations took longest, as seconds for the average rank."""
    measures = measure(recording)
    frames = [*map(user_frame, recording.stacks), None]  # The last is what an index of NONE picks.
    sites = list(dict.fromkeys(frames))
    numbers = {frame: number for number, frame in enumerate(sites)}
    site = np.array([numbers[frame] for frame in frames])[recording.operations["stack"]]
    transfer, wait = (
        np.bincount(site, np.nan_to_num(seconds), len(sites)) / max(recording.world_size, 1)
        for seconds in (measures.transfer_s, measures.wait_s)
    )
    top = [index for index in np.argsort(-transfer - wait)[:_MAX_SITES] if transfer[index]]
    labels = [
        _text(place_with_source(frame) if frame else "unknown line") for frame in (sites[i] for i in top)
    ]
    shared = {"orientation": "h", "hovertext": labels, "hovertemplate": "%{hovertext}<br>%{x:.3~f} s"}
    parts = (("transfer", transfer, _BLUE), ("waiting for peers", wait, _ORANGE))
    traces = [
        go.Bar(x=seconds[top], name=name, marker_color=colour, **shared) for name, seconds, colour in parts
    ]
    figure = _figure("Time by call site", traces if top else [], _UNTIMED, "Seconds for the average rank", "")
    figure.update_layout(barmode="stack", height=max(180 + 30 * len(top), 320), legend_traceorder="normal")
    return figure.update_yaxes(tickvals=list(range(len(top))), ticktext=labels, autorange="reversed")


def _figure(title: str, traces: Sequence[BaseTraceType], empty: str, x: str, y: str) -> go.Figure:
    figure = go.Figure(traces)
    figure.update_layout(title=title, xaxis_title=x, yaxis_title=y, template="plotly_white", showlegend=True)
    if not traces:
        figure.add_annotation(text=empty, xref="paper", yref="paper", x=0.5, y=0.5, showarrow=False)
        figure.update_xaxes(visible=False).update_yaxes(visible=False)
    return figure


def _text(untrusted: str) -> str:
    """Plotly reads tags in a label, TeX between dollar signs, and ``%{...}`` in a template."""
    escaped = html.escape(shorten(printable(untrusted), 72), quote=False)
    return escaped.replace("$", "&#36;").replace("%", "&#37;")


def _rank_axis(recording: Recording) -> dict[str, object]:
    return {"showgrid": False, "zeroline": False, "dtick": 1 if recording.world_size <= 16 else None}


def _by_name(recording: Recording, chosen: Table) -> Iterator[tuple[str, Table, str]]:
    """The chosen operations, split by name, each part with its colour. Rare names share one part."""
    names, index = np.unique(
        np.array([call.op for call in recording.signatures], object), return_inverse=True
    )
    name = index[recording.operations["signature"]]
    used, counts = np.unique(name, return_counts=True)
    common = used[np.argsort(-counts, kind="stable")[:_MAX_NAMES]]
    parts = [*((_text(names[each]), name == each) for each in common), ("other", ~np.isin(name, common))]
    for number, (label, part) in enumerate(parts):
        if (part & chosen).any():
            yield label, part & chosen, _COLOURS[number]


def _bars(recording: Recording, begin: Table, end: Table) -> Iterator[go.Bar]:
    operations = recording.operations
    track = np.minimum(assign_tracks(operations["rank"], begin, end), _MAX_TRACKS - 1)
    height = 0.8 / (track.max(initial=0) + 1)
    hover = np.array(_descriptions(recording), object)
    done = operations["state"] == OpState.COMPLETED
    # An outline keeps an operation in sight when it is narrower than a pixel.
    parts = [
        (name, part, {"color": c, "line": {"color": c, "width": 1}})
        for name, part, c in _by_name(recording, done)
    ]
    if not done.all():
        hatched = {"color": _RED, "pattern": {"shape": "/"}, "line": {"color": _RED, "width": 1}}
        parts.append(("not completed", ~done, hatched))
    for name, part, marker in parts:
        y = operations["rank"][part] - 0.4 + (track[part] + 0.5) * height
        extent = {"base": begin[part], "x": (end - begin)[part], "y": y, "width": height * 0.9}
        yield go.Bar(
            name=name, orientation="h", marker=marker, hovertext=hover[part], hoverinfo="text", **extent
        )


def _descriptions(recording: Recording) -> list[str]:
    names = [_text(call.op) for call in recording.signatures]
    groups = [_text(group_label(group)) for group in recording.groups]
    frames = [*map(user_frame, recording.stacks), None]
    places = [_text(place_with_source(frame)) if frame else "" for frame in frames]
    rows = recording.operations[["rank", "signature", "seq", "group", "state", "stack"]].tolist()
    return [
        f"rank {rank}: {names[call]} #{seq} on {groups[group]}, {OpState(state).name.lower()}"
        f"<br>{places[stack]}"
        for rank, call, seq, group, state, stack in rows
    ]


def _occupancy(recording: Recording, begin: Table, end: Table) -> go.Heatmap:
    """Ranks against time. Where ranks share a row it shows the least busy, since a culprit is not waiting."""
    step = max(float(end.max()), 1e-6) / _COLUMNS
    ranks, rank = np.unique(recording.operations["rank"], return_inverse=True)
    # An operation raises its rank's load where it begins and lowers it where it ends, within a column too.
    slope = np.zeros((len(ranks), _COLUMNS + 2), np.float32)
    for times, sign in ((begin, 1), (end, -1)):
        fraction, column = np.modf(times / step)
        np.add.at(slope, (rank, column.astype(int)), sign * (1 - fraction))
        np.add.at(slope, (rank, column.astype(int) + 1), sign * fraction)
    busy = np.rint(np.clip(slope.cumsum(axis=1)[:, :_COLUMNS], 0, 1) * 100).astype(np.uint8)
    fold = -(-recording.world_size // _MAX_ROWS)
    rows = np.full((-(-recording.world_size // fold), _COLUMNS), 100, np.uint8)
    np.minimum.at(rows, ranks // fold, busy)
    rows[np.setdiff1d(np.arange(recording.world_size), ranks) // fold] = 0
    who = "rank %{y}" if fold == 1 else f"the least busy of {fold} ranks around %{{y:d}}"
    return go.Heatmap(
        z=rows,
        x0=step / 2,
        dx=step,
        y0=(fold - 1) / 2,
        dy=fold,
        zmin=0,
        zmax=100,
        colorscale=["#f4f8fb", _BLUE],
        colorbar={"title": {"text": "Time in operations", "side": "right"}, "ticksuffix": "%"},
        hovertemplate=who + " at %{x:.3f} s: %{z}%<extra></extra>",
    )


def _by_size(recording: Recording, size: Table, values: Table, title: str, unit: str) -> go.Figure:
    traces = []
    ranks = np.array([len(group.ranks) for group in recording.groups], int)[recording.operations["group"]]
    for name, part, colour, dash in _by_name_and_ranks(recording, (size > 0) & np.isfinite(values), ranks):
        bins = np.rint(np.log2(size[part]) * _SIZES_PER_DOUBLING)
        _, (low, median, high), _ = _summarise(bins, values[part], (0.1, 0.5, 0.9))
        spread = {"array": high - median, "arrayminus": median - low, "thickness": 1}
        hover = f"{name}, %{{x:.3~s}}B: %{{y:.3~g}} {unit}<extra></extra>"
        sizes = _summarise(bins, size[part], ())[2]
        traces.append(
            go.Scatter(
                x=sizes,
                y=median,
                error_y=spread,
                name=name,
                line={"color": colour, "dash": dash},
                hovertemplate=hover,
            )
        )
    figure = _figure(f"{title} by message size", traces, _UNTIMED, "Message size", f"{title} ({unit})")
    figure.update_traces(mode="lines+markers", marker_size=8)
    if traces:
        figure.update_xaxes(**_size_axis(np.concatenate([trace.x for trace in traces])))
    return (
        figure.update_yaxes(type="log", tickformat="~g")
        if unit == "ms"
        else figure.update_yaxes(rangemode="tozero")
    )


def _size_axis(sizes: Table) -> dict[str, object]:
    """Ticks at powers of four, which is where tensors' sizes tend to be."""
    low, high = int(np.log2(sizes.min())) // 2, min(-int(-np.log2(sizes.max()) // 2), 24)
    powers = range(2 * low, 2 * high + 1, 2)
    labels = [f"{2 ** (power % 10)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power // 10]}" for power in powers]
    extent = [(2 * low - 0.5) * np.log10(2), (2 * high + 0.5) * np.log10(2)]
    return {"type": "log", "range": extent, "tickvals": [2**power for power in powers], "ticktext": labels}


def _by_name_and_ranks(
    recording: Recording, chosen: Table, ranks: Table
) -> Iterator[tuple[str, Table, str, str]]:
    """Groups of different sizes are not comparable, so each size has a line of its own."""
    for name, part, colour in _by_name(recording, chosen):
        for count, dash in zip(np.unique(ranks[part])[::-1], cycle(("solid", "dash", "dot", "dashdot"))):
            yield f"{name}, group of {count or 'unknown size'}", part & (ranks == count), colour, dash


def _summarise(keys: Table, values: Table, quantiles: Sequence[float]) -> tuple[Table, list[Table], Table]:
    """The distinct keys, and the quantiles and the mean of the known values of each."""
    keys, values = keys[np.isfinite(values)], values[np.isfinite(values)]
    ordered = values[np.lexsort((values, keys))]
    distinct, index, counts = np.unique(keys, return_inverse=True, return_counts=True)
    first = counts.cumsum() - counts
    picked = [ordered[first + np.rint((counts - 1) * quantile).astype(int)] for quantile in quantiles]
    return distinct, picked, np.bincount(index, values) / counts
