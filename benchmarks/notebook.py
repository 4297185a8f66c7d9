"""How long ``%load_ext nbflight`` takes, and an abort beside restarting the ranks.

python -m benchmarks.notebook [--backend gloo|nccl] [--ranks 4] [--rounds 5]
"""

import argparse
import statistics
import tempfile
import time

from tests.support.kernel import Notebook

LOAD = """
import time
began = time.perf_counter()
%load_ext nbflight
took = time.perf_counter() - began
"""
MODEL = """
%%ranks
layers = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
model = torch.nn.parallel.DistributedDataParallel(layers.to(device))
optimizer = torch.optim.Adam(model.parameters())

def step():
    optimizer.zero_grad()
    model(torch.randn(32, 256, device=device)).sum().backward()
    optimizer.step()

step(), step();
"""
STEP = "%%ranks\nstep()"
HANG = "%%ranks\nif rank: step()"


def load_time(folder):
    with Notebook(folder, load=False) as notebook:
        notebook.run(LOAD)
        return notebook.value("took")


def abort_time(notebook):
    """From the request to the end of a training step in the next cell."""
    hung, monitor = notebook.begin(HANG).wait_for_text("A dump was kept"), notebook.monitor()
    began = time.perf_counter()
    monitor.abort()
    hung.wait()
    notebook.run(STEP)
    return time.perf_counter() - began


def restart_time(notebook, arguments):
    """The same span for one who stops the ranks, starts new ones and makes the model anew."""
    began = time.perf_counter()
    notebook.run("%flight stop")
    notebook.start_ranks(arguments.ranks, arguments.backend)
    notebook.run(MODEL)
    return time.perf_counter() - began


def report(what, times):
    print(f"{what:<22} median {statistics.median(times):6.3f} s   worst {max(times):6.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("gloo", "nccl"), default="gloo")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rounds = range(arguments.rounds)
    with tempfile.TemporaryDirectory() as folder:
        report("%load_ext nbflight", [load_time(folder) for _ in rounds])
        with Notebook(folder) as notebook:
            notebook.start_ranks(arguments.ranks, arguments.backend)
            notebook.run(MODEL)
            aborts = [abort_time(notebook) for _ in rounds]
            restarts = [restart_time(notebook, arguments) for _ in rounds[:2]]
    report("abort to next cell", aborts)
    report("restarting the ranks", restarts)
    ratio = statistics.median(restarts) / statistics.median(aborts)
    print(f"With {arguments.ranks} ranks on {arguments.backend}, an abort is {ratio:.1f} times as fast.")


if __name__ == "__main__":
    main()
