"""A Slurm cluster of one node, which lives in a test's folder."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.launch.support import free_port
from tests.support.waiting import wait_for

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm():
    """The environment in which `srun` reaches it."""
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "srun"))):
        pytest.skip("needs Slurm")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}

        def start(*words):
            daemon = stack.enter_context(subprocess.Popen(words, env=os.environ | variables))
            stack.callback(daemon.terminate)

        ports = {"controller_port": free_port(), "node_port": free_port()}
        host = socket.gethostname().partition(".")[0]
        text = _CONFIGURATION.format(host=host, user=getpass.getuser(), folder=folder, **ports)
        (folder / "slurm.conf").write_text(text)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, "munge")
        start("slurmctld", "-D")
        start("slurmd", "-D")

        def state():
            asked = subprocess.run(
                ["sinfo", "-ho%T"], env=os.environ | variables, capture_output=True, check=False
            )
            return asked.stdout.strip()

        wait_for(lambda: state() == b"idle", "the node", 120)
        yield variables
