"""The checks that need no torch."""

from __future__ import annotations

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from nbflight import __version__
from nbflight.cli.doctor.check import Check
from nbflight.errors import FlightError
from nbflight.job import cgroups, registry
from nbflight.job.settings import Settings
from nbflight.rank import builds
from nbflight.recording.ring.layout import file_size
from nbflight.scan import sampler

_PATIENCE_S = 60.0
_RANKS = 8
_PACKAGES = ("ipykernel", "ipython", "jupyter_server", "jupyterlab", "py-spy")
_ASK_SERVER = """
import json, importlib.metadata as m, jupyter_core.paths as p, jupyter_server.extension.config as c
manager = c.ExtensionConfigManager(read_config_path=p.jupyter_config_path())
found = [it.version for it in m.distributions(name="nbflight")]
print(json.dumps([found[:1], manager.get_jpserver_extensions().get("nbflight.server", False)]))
"""


def versions() -> Iterator[Check]:
    system = f"{platform.system()} {platform.release()} {platform.machine()}, {cgroups.usable_cpus()} CPUs"
    text = f"{__version__} on Python {platform.python_version()}, {system}"
    if sys.platform == "linux":
        yield Check("ok", "nbflight", text)
    else:
        yield Check("FAIL", "nbflight", text, "Record on Linux. Replay and `analyze` work here.")
    found = []
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    yield Check("ok", "packages", ", ".join(found))
    if sys.version_info < (3, 12):
        yield Check(
            "warn", "causes", "inferred, since branches cannot be recorded", "Use Python 3.12 or later."
        )


def job_folder() -> Iterator[Check]:
    fix = "Set NBFLIGHT_DIR to a folder of your own on a local disk."
    try:
        needed = file_size(Settings.from_environment().buffer_size)
    except FlightError as error:
        yield Check("FAIL", "settings", str(error), "Correct or unset that variable.")
        return
    try:
        root = registry.root()
        with registry.locked(root):
            free = shutil.disk_usage(root).free
    except (FlightError, OSError) as error:
        yield Check("FAIL", "job folder", str(error).partition(";")[0], fix)
        return
    text = f"{root} has room for {free // needed:,} ranks"
    if free < _RANKS * needed:
        yield Check(
            "FAIL" if free < 2 * needed else "warn",
            "job folder",
            text,
            f"Run `nbflight jobs --clean`. Or: {fix}",
        )
    else:
        yield Check("ok", "job folder", text)


def shared_memory() -> Iterator[Check]:
    free = shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0
    text = f"{free >> 20:,} MiB free"
    if free >= registry.AMPLE_BYTES:
        yield Check("ok", "/dev/shm", text)
    else:
        fix = "Give Docker `--shm-size=8g`. In Kubernetes, mount an emptyDir of medium Memory there."
        yield Check("warn", "/dev/shm", f"{text}, which is little for NCCL and DataLoaders", fix)


def tracing() -> Iterator[Check]:
    command = [sys.executable, "-c", "import sys; print(flush=True); sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as waiting:
        if waiting.stdout:
            waiting.stdout.readline()
        try:
            sampler.main_thread(waiting.pid)
        except sampler.RefusedError:
            yield Check("warn", "ptrace", "refused, so `nbflight scan` cannot work", sampler.how_to_allow())
        except FlightError as error:
            yield Check(
                "warn", "ptrace", f"`nbflight scan` cannot work: {error}", "pip install --upgrade py-spy"
            )
        else:
            yield Check("ok", "ptrace", "`nbflight scan` can read your processes")


def jupyter() -> Iterator[Check]:
    """The server's Python can differ from this one, which is the kernel's."""
    python = _python_of_server()
    install = f"Install nbflight {__version__} with `{shlex.quote(python)} -m pip`, and restart the server."
    try:
        asked = subprocess.run(
            [python, "-I", "-c", _ASK_SERVER], capture_output=True, timeout=_PATIENCE_S, check=True
        )
        installed, is_enabled = json.loads(asked.stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        yield Check("warn", "Jupyter", f"{python} has no Jupyter server that can be asked", install)
        return
    if installed != [__version__]:
        lacks = f"has nbflight {installed[0]}" if installed else "lacks nbflight"
        yield Check(
            "warn", "Jupyter", f"the server's {python} {lacks}, so buttons wait for a hung cell", install
        )
    elif not is_enabled:
        enable = (
            f"Run `{shlex.quote(python)} -m jupyter server extension enable nbflight.server`, and restart it."
        )
        yield Check("warn", "Jupyter", "the server extension is off, so buttons wait for a hung cell", enable)
    else:
        yield Check("ok", "Jupyter", f"the server extension is on in {python}")


def _python_of_server() -> str:
    """That of the server which started this kernel or terminal, or else of the `jupyter` on PATH."""
    import psutil

    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            words = process.cmdline()
            if any(Path(word).name.startswith("jupyter") for word in words[1:3]) and "python" in words[0]:
                return shutil.which(words[0]) or words[0]
    beside = Path(shutil.which("jupyter") or sys.executable).with_name("python")
    return str(beside) if beside.exists() else sys.executable


def compiler() -> Iterator[Check]:
    if found := builds.compiler():
        yield Check("ok", "compiler", shlex.join(found))
    else:
        text = "none, so recording costs more, and direct calls to NCCL are not seen"
        yield Check("warn", "compiler", text, "Install g++, and run `nbflight build`.")
