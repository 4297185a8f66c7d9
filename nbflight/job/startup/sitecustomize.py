"""``nbflight run`` and ``exec`` put this folder on PYTHONPATH, so that ranks are recorded with no edit.

Every Python that the command starts runs this file, also an old one or one without nbflight.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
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


def _watch() -> None:
    try:
        import_module("nbflight.rank.autostart").watch_libraries()
    except Exception as error:
        print(f"nbflight: ranks are not recorded in {sys.executable}: {error}", file=sys.stderr)


class _FirstImport:
    """An import finder that loads nbflight only once the process shows that it may become a rank."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in ("torch", "cupy"):
            return None
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        _watch()
        return find_spec(name)


try:
    _run_the_users_own()
finally:
    # Only workers have a run id. RANK alone does not tell: some schedulers give it to torchrun itself.
    if {"NBFLIGHT_JOB", "RANK", "TORCHELASTIC_RUN_ID"} <= os.environ.keys():
        _record()
    elif "NBFLIGHT_EXEC" in os.environ and "torch" in sys.modules:  # Their sitecustomize has imported it.
        _watch()
    elif "NBFLIGHT_EXEC" in os.environ:
        sys.meta_path.insert(0, _FirstImport())
