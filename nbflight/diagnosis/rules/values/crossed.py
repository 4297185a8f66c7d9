"""The rule for ``crossed``: ranks go through the same keys in different orders, and reduce unlike things."""

from __future__ import annotations

from collections import defaultdict

from nbflight.diagnosis.findings import Cause, Path
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.values.evidence import checked_by, dismissed_ns, sides, warning
from nbflight.recording.labels import place, place_with_source
from nbflight.recording.model import Frame
from nbflight.recording.user_code import is_user_file
from nbflight.recording.values import Key, Loop
from nbflight.text.phrases import rank_list

_MAX_KEYS = 6
_MAX_SIDES = 4
_MAX_FINDINGS = 4
_LOG_ADVICE = "Log every key on every rank, in the same order, from the first batch on."
Loops = dict[int, Loop]


def find_crossed(context: Context) -> list[Candidate]:
    recording = context.graph.recording
    dismissed = dismissed_ns(recording)
    alike: dict[str, Loops] = defaultdict(dict)
    mismatched = {each.match.members for each in context.disagreements if not each.is_past}
    for rank, values in checked_by(recording, "crossed").items():
        loops = [loop for loop in values.loops if loop.keys and loop.keys[-1].time_ns > dismissed]
        for loop in loops:
            # In a later cell, the user has run another such loop, perhaps with the fix.
            if loop.cell == loops[-1].cell and loop.ranks not in mismatched:
                alike[loop.key][rank] = loop
    complete = (each for each in alike.values() if set(each) == set(each[min(each)].ranks))
    found: dict[int, Candidate] = {}
    for crossing in filter(None, map(_crossing, complete)):
        found.setdefault(*crossing)  # A library's loop can pass its key on to another.
    return list(found.values())[:_MAX_FINDINGS]


def _crossing(loops: Loops) -> tuple[int, Candidate] | None:
    """The first operation in which ranks met with different keys, if each has the others' keys too."""
    keys = {rank: {key.seq: key for key in loop.keys} for rank, loop in loops.items()}
    # A loop with a backward pass in each turn is over data, and its order does not matter.
    if not all(any(key.follows for key in loop.keys) for loop in loops.values()):
        return None
    shared = set.intersection(*({key.digest for key in loop.keys} for loop in loops.values()))
    met = [
        {rank: some[seq] for rank, some in keys.items()}
        for seq in sorted(set.intersection(*map(set, keys.values())))
    ]
    crossed = [
        each
        for each in met
        if len(digests := {key.digest for key in each.values()}) > 1 and digests <= shared
    ]
    return (crossed[0][min(loops)].seq, _finding(loops, crossed)) if crossed else None


def _finding(loops: Loops, crossed: list[dict[int, Key]]) -> Candidate:
    rank = min(loops)
    loop = loops[rank]
    first = crossed[0]
    groups = list(sides({each: tuple(keys[each].digest for keys in crossed) for each in loops}).values())
    has_majority = len(groups[0]) > len(groups[1])
    culprits = [each for ranks in groups[has_majority:] for each in ranks]
    met = list(sides({each: key.digest for each, key in first.items()}).values())[:_MAX_SIDES]
    told = " with ".join(f"{_name(first[ranks[0]])} of {rank_list(ranks)}" for ranks in met)
    at = f" at {place(Frame(*loop.caller))}" if loop.caller[0] else ""
    summary = f"the {loop.op}{at} combined {told}"
    paths = [
        Path(
            ranks,
            "went through "
            + ", ".join(list(dict.fromkeys(_name(keys[ranks[0]]) for keys in crossed))[:_MAX_KEYS]),
        )
        for ranks in groups[:_MAX_SIDES]
    ]
    file, line, function, source = loop.line
    cause = Cause(
        file, line, source, "Ranks go through the same keys in different orders.", True, function, paths
    )
    is_logged = "lightning" in file or ".log" in source
    details = [f"the operations match, so nothing hangs, but the result of #{first[rank].seq} is wrong"]
    if not is_user_file(file):  # That is no line to change.
        details += [f"{rank_list(path.ranks)} {path.text}" for path in paths]
        details.append(f"the loop is at {place_with_source(Frame(*loop.line))}")
    return warning(
        "crossed",
        culprits,
        summary,
        lines={each: it.caller for each, it in loops.items()},
        since_ns=first[rank].time_ns,
        cell=loop.cell,
        details=details,
        advice=_LOG_ADVICE if is_logged else "Go through the keys in `sorted()` order.",
        op=loop.op,
        cause=cause if is_user_file(file) else None,
    )


def _name(key: Key) -> str:
    return f"`{key.text}`" if key.text else "a key"
