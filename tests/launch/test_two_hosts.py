"""A torchrun job on two hosts: network namespaces that the test makes, each with its own job folders.

The ranks talk over one cable and nbflight over another, so that its link can be cut alone.
"""

import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.launch.support import JOB, RUN, hang_in, job_in, verdict
from tests.support.waiting import wait_for


class Network:
    """Both hosts are inside one user namespace, so this needs no privilege and touches no real interface."""

    def __init__(self):
        self.holders = []

    def build(self):
        self._hold("unshare", "-rn")
        self._hold(*self.on(0), "unshare", "-n")
        for subnet, cable in enumerate(("ranks", "control")):
            self.ip(0, f"link add name {cable} type veth peer name {cable} netns {self.holders[1].pid}")
            for host in range(2):
                self.ip(host, f"address add 10.77.{subnet}.{host + 1}/24 dev {cable}")
                self.ip(host, f"link set dev {cable} up")
                self.ip(host, "link set dev lo up")

    def _hold(self, *command):
        holder = subprocess.Popen(
            [*command, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.holders.append(holder)
        if not holder.stdout.readline():
            raise OSError("no namespace")

    def on(self, host):
        return "nsenter", "--preserve-credentials", "-U", "-n", "-t", str(self.holders[host].pid)

    def ip(self, host, words):
        subprocess.run([*self.on(host), "ip", *words.split()], check=True)

    def close(self):
        for holder in self.holders:
            holder.communicate()


@pytest.fixture
def network():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs unshare, nsenter and ip")
    made = Network()
    try:
        try:
            made.build()
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        yield made
    finally:
        made.close()


def test_diagnosed_dumped_and_aborted_from_one_place_across_a_cut(network, launch, root):
    options = "--nnodes", 2, "--master-addr", "10.77.1.1", "--master-port", 29500, "--stall-after", 2
    runs = [
        launch(
            *network.on(host),
            *(*RUN, *options, "--node-rank", host, "--out", f"out{host}", JOB, "skip"),
            NBFLIGHT_DIR=root / str(host),
            GLOO_SOCKET_IFNAME="ranks",
        )
        for host in range(2)
    ]
    job, far = job_in(root / "0"), job_in(root / "1")
    first = hang_in(job)
    assert first["culprits"] == [1]
    runs[1].wait_for_output("Rank 1 has not called all_reduce")
    pids = [rank["pid"] for rank in job.client.status()["ranks"]]

    network.ip(1, "link set dev control down")
    job.wait_for_states("running", "unreachable")
    Path("go").touch()
    wait_for(
        lambda: job.client.status()["ranks"][0]["waiting_in"] == f"all_reduce #{first['seq'] + 2}",
        "training to go on",
    )
    assert job.client.status()["diagnosis"]["findings"] == []

    network.ip(1, "link set dev control up")
    assert (hang_in(job)["seq"], hang_in(job)["culprits"]) == (first["seq"] + 2, [1])
    assert verdict(job.client.dump()) == verdict(far.client.dump()) == [("missing", [1])]

    assert job.client.abort()["stuck"] == []
    assert [run.wait() for run in runs] == [1, 1]
    assert verdict("out0") == [("missing", [1])]
    assert not any(map(psutil.pid_exists, pids))
