"""A recording as a pandas DataFrame. docs/analysis.md describes the columns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbflight.errors import FlightError
from nbflight.protocol.states import OpState
from nbflight.recording.measures import measure
from nbflight.recording.model import NONE, Frame, Recording, Table
from nbflight.recording.user_code import split_at_thread, user_frame

try:
    import pandas as pd
except ImportError:
    raise FlightError("to_pandas() needs pandas: pip install pandas") from None


def to_dataframe(recording: Recording) -> pd.DataFrame:
    operations = recording.operations
    measures = measure(recording)
    return pd.DataFrame(
        {
            "rank": operations["rank"],
            "id": operations["id"],
            **_group_columns(recording),
            "seq": _optional(operations["seq"], 0),
            **_call_columns(recording),
            "state": _text([state.name.lower() for state in OpState], operations["state"]),
            **{name: _times(operations[f"{name}_ns"]) for name in ("issued", "started", "ended")},
            "size_bytes": measures.size_bytes,
            "duration_s": measures.duration_s,
            "wait_s": measures.wait_s,
            "late_s": measures.late_s,
            "bus_bytes_per_s": measures.bus_bytes_per_s,
            **_place_columns(recording),
        }
    )


def _group_columns(recording: Recording) -> dict[str, object]:
    groups = recording.groups
    index = recording.operations["group"]
    return {
        "group": _text([group.name for group in groups], index),
        # A name is used again after an abort and after re-initialising, and its seq starts over.
        "group_id": index,
        "group_description": _text([group.description for group in groups], index),
        "group_size": _optional(np.array([len(group.ranks) for group in groups], np.int64)[index], 0),
    }


def _call_columns(recording: Recording) -> dict[str, object]:
    calls = recording.signatures
    index = recording.operations["signature"]
    return {
        "op": _text([call.op for call in calls], index),
        "input_shapes": np.fromiter((call.input_shapes for call in calls), object)[index],
        "output_shapes": np.fromiter((call.output_shapes for call in calls), object)[index],
        "dtype": _text(
            [", ".join(sorted({*call.input_dtypes, *call.output_dtypes})) for call in calls], index
        ),
        "reduce_op": _text([call.reduce_op for call in calls], index),
        "root": _optional(np.array([call.root for call in calls], np.int64)[index], NONE),
        "peer": _optional(np.array([call.peer for call in calls], np.int64)[index], NONE),
    }


def _place_columns(recording: Recording) -> dict[str, object]:
    # The extra None at the end is what an index of NONE picks.
    found = [*map(user_frame, recording.stacks), None]
    frames = [frame or Frame("", 0, "") for frame in found]
    index = recording.operations["stack"]
    return {
        "file": _text([frame.file for frame in frames], index),
        "line": _optional(np.array([frame.line for frame in frames], np.int64)[index], 0),
        "function": _text([frame.function for frame in frames], index),
        "source": _text([frame.source for frame in frames], index),
        "thread": _text([split_at_thread(stack)[1] or "main" for stack in (*recording.stacks, ())], index),
    }


def _text(values: Sequence[str], index: Table) -> object:
    """A categorical column, which stores each text once however many operations share it."""
    return pd.Categorical([value or None for value in values])[index].remove_unused_categories()


def _optional(values: Table, unknown: int) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(values.astype(np.int64), values == unknown)


def _times(nanoseconds: Table) -> object:
    return pd.to_datetime(_optional(nanoseconds, 0), unit="ns", utc=True)
