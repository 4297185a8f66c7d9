"""The CPU time of launching compiled kernels through Triton's launcher, as a notebook's ranks do.

    python -m benchmarks.launcher

Beside Inductor's own launcher, each in a process of its own. The tensors are tiny, so only the CPU counts.
"""

import os
import statistics
import time

from benchmarks.turns import serving

KERNELS, CALLS, TURNS = 12, 1000, 15


def chain(x):
    """Reductions along different dimensions are not fused, so each is a kernel."""
    for step in range(KERNELS):
        x = x.softmax(step % 2)
    return x


def serve(pipe, static):
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = static
    os.environ["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
    import torch

    function, x = torch.compile(chain), torch.rand(32, 32, device="cuda")
    while pipe.recv():
        began = time.perf_counter()
        for _ in range(CALLS):
            function(x)
        torch.cuda.synchronize()
        pipe.send((time.perf_counter() - began) / CALLS / KERNELS * 1e6)


def main():
    with serving(serve, [("1",), ("0",)]) as ask:
        turns = [ask() for _ in range(TURNS + 1)][1:]
    inductors, tritons = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(other / own for own, other in turns)
    print(f"A kernel: Inductor's launcher {inductors:.1f} µs, Triton's {tritons:.1f} µs, {ratio:.2f}x")


if __name__ == "__main__":
    main()
