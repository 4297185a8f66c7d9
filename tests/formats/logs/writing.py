"""Logs in the forms that PyTorch and torchrun print, and the ways in which users then mangle them."""

import random

import nbflight

WORLD = "PG ID 0 PG GUID 0(default_pg)"
HEADER = "[E0314 09:26:53.589793238 ProcessGroupNCCL.cpp:689]"


def timeout(rank, seq, op="ALLREDUCE", size=64, group=WORLD, member=None):
    member = rank if member is None else member
    work = f"WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000)"
    return [
        f"[rank{rank}]:{HEADER} [Rank {member}] Watchdog caught collective operation timeout: {work} "
        "ran for 600011 milliseconds before timing out.",
        f"[rank{rank}]:{HEADER} [{group} Rank {member}]  failure detected by watchdog at work sequence id: "
        f"{seq} PG status: last enqueued work: {seq}, last completed work: {seq - 1}",
    ]


def dump_signal(rank, issued, completed, origin=0):
    source = "this local rank" if origin == rank else f" rank {origin}"
    return [
        f"[rank{rank}]:{HEADER} [{WORLD} Rank {rank}] Received a dump signal due to a collective timeout "
        f"from {source} and we will try our best to dump the debug info. Last enqueued NCCL work: {issued}, "
        f"last completed NCCL work: {completed}.This is most likely caused by incorrect usages of collectives"
    ]


def traceback(rank, error, line=41, inside=()):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/project/train.py", line {line}, in <module>',
        '    step(batch, token="hunter2x9")',
        *(
            f'  File "/venv/site-packages/torch/distributed/distributed_c10d.py", line 9, in {it}'
            for it in inside
        ),
        error,
    ]
    return [f"[rank{rank}]: " * (rank is not None) + each for each in lines]


def table(root_cause, **others):
    def row(rank, code):
        return [f"  rank      : {rank} (local_rank: {rank})", f"  exitcode  : {code} (pid: {900 + rank}) "]

    failures = [line for name, code in others.items() for line in row(int(name[4:]), code)]
    return ["Failures:", *failures, "Root Cause (first observed failure):", "[0]:", *row(*root_cause)]


def wrapped(lines, rng):
    width = rng.randrange(70, 200)
    return [line[start : start + width] for line in lines for start in range(0, len(line), width)]


def with_noise(lines, rng):
    noise = "epoch 3: loss 0.412 | NCCL INFO Channel 00/02 : 0 1"
    counts = [rng.choice((0, 0, 1, 900 if HEADER in line else 2)) for line in lines]
    return [each for line, count in zip(lines, counts, strict=True) for each in [noise] * count + [line]]


MANGLINGS = {
    "timestamps": lambda lines, _: [f"2026-03-14T09:26:53.58Z {line}" for line in lines],
    "srun's labels": lambda lines, _: [f" 3: {line}" for line in lines],
    "a pod's name": lambda lines, _: [f"[pod/trainer-7/main] {line}" for line in lines],
    "progress bars": lambda lines, _: [
        f" 12%|█▏  | 12/100 [00:03<00:22]\r 13%|█▎  |{line}" for line in lines
    ],
    "colours": lambda lines, _: [f"\x1b[31m{line}\x1b[0m" for line in lines],
    "pasted twice": lambda lines, _: lines * 2,
    "wrapped": wrapped,
    "noise": with_noise,
}


def mangled(lines, name, seed=0):
    return MANGLINGS[name](lines, random.Random(seed))


def diagnose(folder, lines, name="job.log", **options):
    (folder / name).write_text("\n".join(lines) + "\n", **{"encoding": "utf-8"} | options)
    return nbflight.load(folder / name).diagnose()


def blamed(diagnosis):
    return [(finding.kind, finding.culprits) for finding in diagnosis.findings]
