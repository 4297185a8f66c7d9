"""What the trail of branches costs: a tokeniser's loop, a loader, and a GPT-2 step that is bound by the CPU.

python -m benchmarks.trail      (Python 3.12 or later; the step needs torch)

Each figure is the ratio of the best of many alternating runs, with the trail and without.
"""

import random
import time
from importlib.util import find_spec
from types import FunctionType, SimpleNamespace

from nbflight.rank.insight.trail import Trail

WORDS = ["".join(random.Random(n).choices("abcdefgh", k=2 + n % 7)) for n in range(20_000)]
VOCABULARY = {word: number for number, word in enumerate(WORDS[::2])}
ring = SimpleNamespace(head=0)


def tokenise():
    tokens = []
    for word in WORDS:
        if word in VOCABULARY:
            tokens.append(VOCABULARY[word])
        else:
            for letter in word:
                if letter != "a":
                    tokens.append(ord(letter))
    return tokens


def load():
    """Small batches of Python-made samples, with an operation after each."""
    for start in range(0, len(WORDS), 100):
        batch = []
        for word in WORDS[start : start + 100]:
            try:
                sample = [VOCABULARY[word]]
            except KeyError:
                sample = [ord(letter) for letter in word]
            while len(sample) < 8:
                sample.append(0)
            batch.append(sample)
        ring.head += 1


def gpt2_step():
    """Twelve blocks of GPT-2's structure, in the user's code, so narrow that Python and dispatch dominate."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    blocks = [
        nn.ModuleList(
            [
                nn.LayerNorm(16),
                nn.Linear(16, 48),
                nn.Linear(16, 16),
                nn.LayerNorm(16),
                nn.Linear(16, 64),
                nn.Linear(64, 16),
            ]
        )
        for _ in range(12)
    ]
    optimizer = torch.optim.AdamW(nn.ModuleList(blocks).parameters())

    def step():
        x = torch.ones(1, 8, 16)
        for norm, attention, projection, second_norm, up, down in blocks:
            parts = attention(norm(x)).chunk(3, -1)
            if x.ndim == 3:
                x = x + projection(nn.functional.scaled_dot_product_attention(*parts, is_causal=True))
            if norm.training:
                x = x + down(nn.functional.gelu(up(second_norm(x))))
        x.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        ring.head += 1

    return step


def compare(name, work, runs):
    # A copy under a library's file name gets no events.
    code = work.__code__.replace(co_filename="/site-packages/plain.py")
    plain = FunctionType(code, work.__globals__, closure=work.__closure__)
    best = {plain: 1e9, work: 1e9}
    for _ in range(runs):
        for function in best:
            began = time.thread_time()
            function()
            best[function] = min(best[function], time.thread_time() - began)
    print(f"{name:12}{best[work] / best[plain]:6.3f}x of {best[plain] * 1000:.1f} ms")


if __name__ == "__main__":
    step = gpt2_step() if find_spec("torch") else None
    trail = Trail(ring, lambda _: None)
    trail.start()
    assert trail.is_on, "this needs Python 3.12 or later"
    compare("tokeniser", tokenise, 200)
    compare("loader", load, 200)
    if step:
        compare("GPT-2 step", step, 400)
