"""Turns the ranks' answers to ``%flight check`` into sentences."""

from __future__ import annotations

from collections import defaultdict

from nbflight.diagnosis.rules.values.evidence import listing, sides
from nbflight.protocol.checks import Checked, Copy
from nbflight.text.phrases import rank_list


def copies_by_identity(answers: list[Checked]) -> dict[str, dict[int, Copy]]:
    found: dict[str, dict[int, Copy]] = defaultdict(dict)
    for answer in answers:
        for copy in answer["copies"]:
            found[copy["identity"]][answer["rank"]] = copy
    return {identity: copies for identity, copies in found.items() if len(copies) > 1}


def difference(copies: dict[int, Copy], answers: list[Checked]) -> str:
    """Empty if they are equal."""
    groups = list(sides({rank: tuple(copy["digests"].items()) for rank, copy in copies.items()}).values())
    if len(groups) == 1:
        return ""
    first = copies[groups[0][0]]
    keys = dict.fromkeys(key for copy in copies.values() for key in copy["digests"])
    names = [key for key in keys if len({copy["digests"].get(key) for copy in copies.values()}) > 1]
    who = " versus ".join(map(rank_list, groups))
    text = f"The replicas of `{first['name']}` differ in {listing(names)}: {who}."
    damaged = {answer["rank"] for answer in answers if "weights" in answer["nonfinite"]}
    source = next((ranks[0] for ranks in groups if damaged.isdisjoint(ranks)), None)
    if first["is_ddp"] and source is not None:
        return f"{text} `%flight repair --from {source}` makes them equal again."
    return f"{text} Load a checkpoint."


def nonfinite(answers: list[Checked]) -> list[str]:
    ranks = defaultdict(list)
    for answer in answers:
        for part, names in answer["nonfinite"].items():
            ranks[part, listing(names)].append(answer["rank"])
    return [
        f"On {rank_list(some)}, there is NaN or inf in the {part} of {names}."
        for (part, names), some in ranks.items()
    ]


def all_clear(equal: list[dict[int, Copy]], answers: list[Checked]) -> list[str]:
    """What was checked and found in order."""
    lines = [
        f"The replicas of `{copies[min(copies)]['name']}` are equal, bit for bit, on {rank_list(copies)}."
        for copies in equal
    ]
    if not any(answer["parameters"] for answer in answers):
        return ["No variable leads to a model, so there was nothing to check."]
    if not copies_by_identity(answers):
        lines.append(
            "No model has replicas to compare: none is wrapped in DDP or replicated on a device mesh."
        )
    if not any(answer["nonfinite"] for answer in answers):
        lines.append("No weight, gradient or optimizer state is NaN or inf.")
    return lines
