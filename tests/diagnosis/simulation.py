"""Random jobs, played out step by step. They know who is at fault, and share no logic with the diagnosis."""

from collections import Counter
from dataclasses import dataclass, field, replace

from nbflight.protocol.states import OpState
from nbflight.recording.model import NONE
from tests.diagnosis.scene import Scene, stack_at, tensor

TICK_S = 1e-5
BEGINNING_S = 1
FAULTS = ("missing", "dead", "mismatch", "deadlock", "stalled")


@dataclass(frozen=True)
class Call:
    op: str
    group: int
    line: int
    elements: int
    peer: int = NONE


@dataclass
class Program:
    size: int
    backend: str
    groups: list
    steps: list  # For each rank. A step is one call, or a batch of several.
    jammed: tuple = ()  # The rank and the step at which its GPU stops.
    dead: int = NONE

    def renumbered(self, new):
        def moved(call):
            return call if call.peer == NONE else replace(call, peer=new[call.peer])

        steps = [[tuple(map(moved, step)) for step in self.steps[new.index(r)]] for r in range(self.size)]
        groups = [[new[rank] for rank in group] for group in self.groups]
        jammed = self.jammed and (new[self.jammed[0]], self.jammed[1])
        return Program(self.size, self.backend, groups, steps, jammed, [*new, NONE][self.dead])


def random_program(random, backend=None):
    size = random.randint(3, 9)
    everyone = list(range(size))
    groups = [everyone, everyone]
    groups += [sorted(random.sample(everyone, random.randint(2, size))) for _ in range(random.randint(0, 4))]
    program = Program(size, backend or random.choice(["gloo", "nccl"]), groups, [[] for _ in everyone])
    body = [_random_statement(random, program, line) for line in range(1, random.randint(3, 9))]
    body += [{rank: (Call("all_reduce", group, 50 + group, 4),) for rank in everyone} for group in (0, 1)]
    for statement in body * random.randint(2, 4):
        for rank, step in statement.items():
            program.steps[rank].append(step)
    return program


def _random_statement(random, program, line):
    group = random.randrange(len(program.groups))
    members, elements, choice = program.groups[group], random.choice([1, 64, 4096]), random.random()
    if choice < 0.2:
        sender, receiver = random.sample(members, 2)
        return {
            sender: (Call("send", group, line, elements, receiver),),
            receiver: (Call("recv", group, line, elements, sender),),
        }
    if choice < 0.35:
        return {
            rank: (
                Call("send", group, line, elements, members[(place + 1) % len(members)]),
                Call("recv", group, line, elements, members[place - 1]),
            )
            for place, rank in enumerate(members)
        }
    op = random.choice(["all_reduce", "broadcast", "barrier"])
    return dict.fromkeys(members, (Call(op, group, line, elements),))


def with_fault(random, program, kind):
    """The faulty program and its culprit."""
    rank = random.randrange(program.size)
    steps = list(program.steps[rank])
    at = random.randrange(len(steps))
    pair = random.choice([index for index, step in enumerate(steps) if step[0].line == 50])
    changes = {}
    if kind in ("missing", "dead"):
        steps, changes = steps[:at], {"dead": rank} if kind == "dead" else {}
    elif kind == "mismatch":
        steps[pair] = (replace(steps[pair][0], **random.choice([{"elements": 5}, {"op": "broadcast"}])),)
    elif kind == "deadlock":
        steps[pair : pair + 2] = steps[pair + 1], steps[pair]
    else:
        changes = {"jammed": (rank, pair), "backend": "nccl"}
    return replace(program, steps=[*program.steps[:rank], steps, *program.steps[rank + 1 :]], **changes), rank


@dataclass
class _Step:
    calls: tuple
    keys: list
    times: list = field(default_factory=list)  # Issued, started and ended, as far as it has come.


class Run:
    """On NCCL a rank issues several steps ahead of its stream. On Gloo it waits for each."""

    def __init__(self, program, random):
        self.program, self._random, self.now = program, random, BEGINNING_S
        self._ahead = random.randint(1, 6) if program.backend == "nccl" else 1
        self._steps = [self._keyed(rank) for rank in range(program.size)]
        self._issued, self._ended, self._arrived = Counter(), Counter(), Counter()

    def _keyed(self, rank):
        counts, steps = Counter(), []
        for calls in self.program.steps[rank]:
            steps.append(_Step(calls, []))
            for call in calls:
                channel = call.group, *{"send": (rank, call.peer), "recv": (call.peer, rank)}.get(call.op, ())
                counts[channel] += 1
                steps[-1].keys.append((channel, counts[channel]))
        return steps

    def play(self, moves=10**9):
        for _ in range(moves):
            possible = [(rank, index) for rank in range(self.program.size) for index in self._movable(rank)]
            if not possible:
                break
            self._move(*self._random.choice(possible))
        return self

    def _movable(self, rank):
        steps, issued, head = self._steps[rank], self._issued[rank], self._ended[rank]
        if issued < min(len(steps), head + self._ahead):
            yield issued
        can_move = head < issued and self.program.jammed != (rank, head)
        if can_move and (len(steps[head].times) == 1 or all(map(self._is_full, steps[head].keys))):
            yield head

    def _is_full(self, key):
        channel = key[0]
        return self._arrived[key] == (2 if len(channel) > 1 else len(self.program.groups[channel[0]]))

    def _move(self, rank, index):
        step = self._steps[rank][index]
        self.now += TICK_S
        step.times.append(self.now)
        if len(step.times) == 1:
            self._issued[rank] += 1
        elif len(step.times) == 2:
            self._arrived.update(step.keys)
        else:
            self._ended[rank] += 1

    def scene(self):
        program = self.program
        scene = Scene(program.size, program.backend)
        for members in program.groups[1:]:
            scene.group(members)
        for rank, steps in enumerate(self._steps):
            first_id = 0
            for step in steps[: self._issued[rank]]:
                self._record(scene, rank, step, first_id if len(step.calls) > 1 else NONE)
                first_id += len(step.calls)
        if program.dead != NONE:
            scene.state([program.dead], "dead", self.now, ended=True)
        return scene

    def _record(self, scene, rank, step, batch):
        waiting = OpState.SCHEDULED if self.program.backend == "nccl" else OpState.STARTED
        state = [waiting, OpState.STARTED, OpState.COMPLETED][len(step.times) - 1]
        end = step.times[2] if state == OpState.COMPLETED else 0
        for call in step.calls:
            more = {"stack": stack_at(call.line), "batch": batch, "peer": call.peer, **tensor(call.elements)}
            scene.call([rank], call.op, state, step.times[0], end, call.group, **more)
