"""Puts the ranks' variables side by side: their answers to ``inspect``, or what a recording holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from nbflight.protocol.inspection import Answer, Inspected, Inspection, RankValue, Value, Variable
from nbflight.recording.model import Recording
from nbflight.text.escaping import printable
from nbflight.text.phrases import rank_list, ranks_do, sentence
from nbflight.text.places import line_name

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
    variables.sort(key=lambda each: len(each["values"]))  # One that differs on every rank says the least.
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


def recorded(recording: Recording) -> Inspected:
    """The variables that differ, from the summaries that the ranks had written."""
    answers = {
        rank.rank: Answer(
            question=0,
            frames=[
                f"{line_name(frame.file, frame.line)} in {frame.function}" if frame.line else "the top level"
                for frame, _ in rank.scopes
            ],
            values=[
                RankValue(name=name, place=frame.function, text=text, identity="", sample=[])
                for frame, values in rank.scopes
                for name, text in values.items()
            ],
        )
        for rank in recording.ranks
        if rank.scopes
    }
    silent = {rank.rank: "its variables were not recorded" for rank in recording.ranks if not rank.scopes}
    return compare(Inspection(expression="", ranks=None, frame=0, only_reads=True), answers, silent)


def stacks_and_variables(recording: Recording) -> list[dict[str, object]]:
    """For ``--json``. Each rank's stack is innermost first, and so are its frames that have variables."""
    return [
        {
            "rank": rank.rank,
            "stack": [frame._asdict() for frame in rank.stack],
            "variables": [{**frame._asdict(), "values": values} for frame, values in rank.scopes],
        }
        for rank in recording.ranks
    ]


def describe(inspected: Inspected, is_listing: bool) -> str:
    """As text, with a row for each group of like ranks."""
    lines = _rows(inspected["values"], "")
    for variable in inspected["variables"]:
        place = "" if variable["place"] == "<module>" else f"  (in {variable['place']})"
        lines += [variable["name"] + place, *_rows(variable["values"], "  ")]
    if is_listing and not lines and inspected["frames"]:
        lines = ["No variable differs between the ranks."]
    if is_listing or len(inspected["frames"]) > 1:
        lines += [
            "",
            *(
                sentence(f"{ranks_do(it['ranks'], 'is', 'are')} at {it['text']}")
                for it in inspected["frames"]
            ),
        ]
    lines += [
        sentence(f"no answer from {rank_list(it['ranks'])}: {it['text']}") for it in inspected["unanswered"]
    ]
    return "\n".join(map(printable, lines)).strip("\n")


def _rows(values: list[Value], indent: str) -> list[str]:
    names = [rank_list(value["ranks"]) for value in values]
    width = max(map(len, names), default=0)
    return [
        f"{indent}{'' if number else name:{width}}   {line}"
        for name, value in zip(names, values, strict=True)
        for number, line in enumerate(value["text"].split("\n"))
    ]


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
