"""The small job on ipyparallel's engines, as ``%%px`` runs it."""

import sys
from pathlib import Path

import ipyparallel

with ipyparallel.Cluster(n=2, controller_ip="127.0.0.1", controller_location="127.0.0.1") as client:
    engines = client[:]
    engines.block = True
    engines.scatter("rank", [0, 1], flatten=True)
    engines.execute(f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from job import *")
    engines.execute("import nbflight; nbflight.record()")
    engines.execute(f"device = join(rank, 2, init_method='tcp://127.0.0.1:{sys.argv[1]}'); model = rank")
    try:
        engines.execute("step(device)\nwait_for_file('never') if rank else step(device)")
    except ipyparallel.CompositeError as error:
        print("raised:", [raised[0] for raised in error.elist])
    engines.execute("result = step(device) + model")
    print("went on:", engines["result"], flush=True)
