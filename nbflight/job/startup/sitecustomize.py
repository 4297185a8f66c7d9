"""``nbflight run`` puts this folder on PYTHONPATH, so that torchrun's workers record from their start."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

_HERE = str(Path(__file__).parent)


def _run_the_users_own() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    this = sys.modules.pop(__name__)
    try:
        if find_spec(__name__):
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


def _record() -> None:
    # The rank's own subprocesses get the environment that they would have had without nbflight.
    if users := [entry for entry in os.environ.pop("PYTHONPATH", _HERE).split(os.pathsep) if entry != _HERE]:
        os.environ["PYTHONPATH"] = os.pathsep.join(users)
    try:
        import_module("nbflight").record()
    except Exception as error:
        print(f"nbflight: [rank {os.environ['RANK']}] this rank is not recorded: {error}", file=sys.stderr)


try:
    _run_the_users_own()
finally:
    # Only workers have a run id. RANK alone does not tell: some schedulers give it to torchrun itself.
    if {"NBFLIGHT_JOB", "RANK", "TORCHELASTIC_RUN_ID"} <= os.environ.keys():
        _record()
