"""Puts the ranks' answers to ``inspect`` side by side."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from nbflight.protocol.inspection import Answer, Inspected, Inspection, RankValue, Value, Variable
from nbflight.text.phrases import rank_list

_ABSENT = RankValue(name="", place="", text="(not defined)", identity="", sample=[])


def compare(request: Inspection, answers: Mapping[int, Answer], silent: Mapping[int, str]) -> Inspected:
    by_name: dict[tuple[str, str], dict[int, RankValue]] = defaultdict(dict)
    for rank, answer in answers.items():
        for value in answer["values"]:
            by_name[value["place"] if value["name"] else "", value["name"]][rank] = value
    values = _grouped(by_name.pop(("", ""), {}))
    ranks_in: dict[str, set[int]] = defaultdict(set)
    for (place, _), held in by_name.items():
        ranks_in[place].update(held)
    variables = [
        Variable(name=name, place=place, values=_grouped(dict.fromkeys(ranks_in[place], _ABSENT) | held))
        for (place, name), held in by_name.items()
    ]
    frames = {
        rank: it["frames"][min(request["frame"], len(it["frames"]) - 1)] for rank, it in answers.items()
    }
    return Inspected(
        values=values,
        variables=[each for each in variables if len(each["values"]) > 1 or len(answers) == 1],
        frames=_by_text(frames),
        depth=max((len(answer["frames"]) for answer in answers.values()), default=0),
        unanswered=_by_text(silent),
    )


def _grouped(values: Mapping[int, RankValue]) -> list[Value]:
    """The largest group comes first, and the others say how far they are from it."""
    alike = defaultdict(list)
    for rank, value in sorted(values.items()):
        alike[value["text"], value["identity"]].append(rank)
    groups = sorted(alike.values(), key=lambda ranks: -len(ranks))
    return [
        Value(ranks=ranks, text=values[ranks[0]]["text"] + _distance(values, ranks, groups[0]))
        for ranks in groups
    ]


def _distance(values: Mapping[int, RankValue], ranks: list[int], usual: list[int]) -> str:
    own, other = values[ranks[0]], values[usual[0]]
    if ranks is usual:
        return ""
    pairs = (
        zip(own["sample"], other["sample"], strict=True) if len(own["sample"]) == len(other["sample"]) else ()
    )
    if gap := max((abs(one - two) for one, two in pairs), default=0):
        return f" (differs from {rank_list(usual)} by {gap:.3g} or more)"
    return f" (differs from {rank_list(usual)})" * (own["text"] == other["text"])


def _by_text(texts: Mapping[int, str]) -> list[Value]:
    alike = defaultdict(list)
    for rank, text in sorted(texts.items()):
        alike[text].append(rank)
    return [Value(ranks=ranks, text=text) for text, ranks in alike.items()]
