"""Writes training loops that have one planted divergence among harmless differences."""

import random
import textwrap

HELPERS = """
import random
draws = random.Random(rank)
failures = set()

def read(step):
    if (rank, step) == ({retrier}, 1) and step not in failures:
        failures.add(step)
        raise TimeoutError("storage is busy")
    return [draws.random() for _ in range(3)]

def check(batch, step):
    if (rank, step) == ({culprit}, {at}):{raise_mark}
        raise ValueError("corrupt sample"){raise_mark}

def batches(count):
    return [[rank == {culprit} and step == {at}, step] for step in range(count)]
"""
HARMLESS = [
    "if rank == 0 and step % 2 == 0:\n    log.append(step)",
    "if draws.random() < 0.5:\n    scale = 2\nelse:\n    scale = 1",
    "for attempt in range(3):\n    try:\n        rows = read(step)\n        break\n"
    "    except TimeoutError:\n        continue",
    "if step % 3 == 0:\n    dist.all_reduce(step)",
    "if rank == 0:\n    dist.broadcast(step)\nelse:\n    dist.broadcast(None)",
    "for item in range(rank + 1):\n    log.append(item)",
    "if step > 10**9:\n    break",
    "if step < 0:\n    continue",
    "if rank != 0:\n    dist.barrier()\nlog.append(0)\nif rank == 0:\n    dist.barrier()",
]
CONDITIONS = ["rank == {culprit} and step == {at}", "batch[0]", "(rank, step) == ({culprit}, {at})", "is_bad"]
FAULTS = {
    "continue": "if {condition}:  # FAULT\n    continue\n{step}",
    "one line": "if {condition}: continue  # FAULT\n{step}",
    "break before": "if {condition}:  # FAULT\n    break\n{step}",
    "break after": "{step}\nif {condition}:  # FAULT\n    break",
    "return": "if {condition}:  # FAULT\n    return\n{step}",
    "extra call": "{step}\nif {condition}:  # FAULT\n    dist.barrier()",
    "guard": "if not ({condition}):  # FAULT\n    {step}",
    "except": "try:\n    check(batch, step)\n    {step}\nexcept ValueError:  # FAULT\n    continue",
    "flag": "if {condition}:  # FAULT\n    stop = True\n{step}\nif stop and step % 2:  # FAULT\n    break",
    "inner loop": "keys = ['loss'] + ['acc'] * (not batch[0])\n"
    "for key in keys:  # FAULT\n    dist.all_reduce(key)\n{step}",
    "short loader": "{step}",
}


def program(seed, steps=None):
    """The source, the kind of its fault, its culprit and its number of ranks."""
    chance = random.Random(seed)
    kind = list(FAULTS)[seed % len(FAULTS)]
    world_size = chance.choice([2, 3, 4])
    steps = steps or chance.randint(8, 40)
    facts = {"culprit": chance.randrange(world_size), "at": chance.randrange(2, min(steps - 3, 30))}
    fault = FAULTS[kind].format(condition=chance.choice(CONDITIONS).format(**facts), step="update(batch)")
    parts = chance.sample(HARMLESS, 3)
    parts.insert(chance.randint(0, 3), fault)
    is_short = kind == "short loader"
    count = f"{steps} - (rank == {facts['culprit']})" if is_short else steps
    loop = f"for step, batch in enumerate(loader):{'  # FAULT' * is_short}\n"
    loop += textwrap.indent("\n".join(["is_bad = batch[0]", *parts]), "    ")
    body = f"log = []\nstop = False\nloader = batches({count})\n{loop}\n"
    source = HELPERS.format(
        retrier=chance.randrange(world_size), raise_mark="  # FAULT" * (kind == "except"), **facts
    )
    source += "\ndef update(batch):\n    dist.all_reduce(batch)\n\n"
    if kind == "return" or chance.random() < 0.5:
        body = f"def train():\n{textwrap.indent(body, '    ')}\ntrain()\n"
    return source + body + chance.choice(["", "dist.barrier()\n"]), kind, facts["culprit"], world_size


def fault_lines(source):
    return {number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# FAULT")}
