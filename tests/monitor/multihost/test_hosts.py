"""The link between hosts. A host is a root of job folders, so two roots and the loopback make two."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

import nbflight
from nbflight.errors import FlightError
from nbflight.job import kinds, link, registry
from nbflight.job.settings import Settings
from nbflight.monitor.multihost import wire
from tests.launch.support import free_port, job_in
from tests.monitor.support import listening_ports, monitors, restart_monitor
from tests.support.waiting import wait_for

SECRET = "a secret of some length"
AN_HOUR_FAST = "import time; real = time.time_ns; time.time_ns = lambda: real() + 3600 * 10**9"


@pytest.fixture
def hosts(puppets, root):
    """Rank 0 on one host, and rank 1 on another whose clock is an hour fast."""
    Path("sitecustomize.py").write_text(AN_HOUR_FAST)
    port, found = free_port(), []
    for rank in range(2):
        environment = {
            "NBFLIGHT_DIR": str(root / str(rank)),
            "NBFLIGHT_MONITOR": f"127.0.0.1:{port}",
            "NBFLIGHT_SECRET": SECRET,
            "NBFLIGHT_STALL_AFTER": "1",
            "NBFLIGHT_ON_FAULT": "report",
            "NBFLIGHT_DUMP_PREFIX": f"host{rank}/",
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(Path.cwd()) * rank, os.environ.get("PYTHONPATH")])
            ),
        }
        ranks = puppets("key", [rank], 2, environment=environment)
        found.append(job_in(root / str(rank)))
        found[-1].ranks = ranks
    found[0].wait_for_states("running", "running")
    return (*found, port)


def operations(job):
    return [rank["operations"] for rank in job.client.status()["ranks"]]


def test_clocks_are_corrected_and_the_far_host_can_dump_and_abort(hosts, root):
    near, far, port = hosts
    before_ns = time.time_ns()
    far.ranks[0].start("hang()")
    assert far.finding("missing")["culprits"] == [0]

    path = Path(far.client.dump())
    assert path.parent.name == "host1"
    assert abs(nbflight.load(path).operations["issued_ns"][0] - before_ns) < 600e9
    assert far.client.abort()["stuck"] == []
    assert [len(job.ranks[0].ask("caught")) for job in (near, far)] == [1, 1]
    assert [listening_ports(monitors(job.folder)[0]) for job in (near, far)] == [[("127.0.0.1", port)], []]

    for job in (near, far):
        job.ranks[0].process.stdin.close()
    wait_for(lambda: not monitors(root) and not list(root.glob("*/*")), "both hosts to clean up")


def test_a_silent_host_is_unreachable_and_catches_up_and_both_ends_can_restart(hosts):
    near, far, _ = hosts
    (relay,) = monitors(far.folder)
    relay.send_signal(signal.SIGSTOP)
    try:
        near.wait_for_states("running", "unreachable")
        wait_for(lambda: near.dumps("unreachable"), "the dump of what the silent host had sent")
        near.ranks[0].do("all_reduce(times=3000)")
        far.ranks[0].do("all_reduce(times=5); all_reduce(size=9); all_reduce(times=2994)")
        assert "could not be reached" in nbflight.load(near.client.dump()).job.notes[0]
        assert near.client.status()["diagnosis"]["findings"] == []
    finally:
        relay.send_signal(signal.SIGCONT)
    assert near.finding("mismatch")["seq"] == 6

    for count, restarted in enumerate((far, near), 3001):
        restart_monitor(restarted)
        for job in (near, far):
            job.ranks[0].do("all_reduce()")
        wait_for(lambda count=count: operations(near) == [count, count], "both ranks' operations")
        assert len(nbflight.load(near.client.dump()).operations) == 2 * count


def test_a_host_that_has_lost_the_monitor_says_so_and_keeps_its_own_ranks(hosts):
    near, far, _ = hosts
    near.ranks[0].kill()
    near.folder.remove()
    wait_for(lambda: not monitors(near.folder), "the monitor to end")
    far.ranks[0].do("all_reduce(times=3)")
    with pytest.raises(FlightError, match="cannot be reached"):
        far.client.status()

    far.ranks[0].kill()

    wait_for(lambda: not monitors(far.folder), "the relay to end")
    recording = nbflight.load("host1")
    assert (len(recording.operations), recording.ranks[0].state) == (3, "unreachable")


def handshake(caller, port):
    with caller.get_monitor_socket() as events:
        caller.connect(f"tcp://127.0.0.1:{port}")
        ends = (zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_DISCONNECTED)
        while (event := recv_monitor_message(events)["event"]) not in ends:
            pass
        caller.disable_monitor()
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_the_link_is_closed_without_the_secret_and_narrow_with_it(hosts):
    near, _, port = hosts
    with zmq.Context() as context:
        context.linger = 0
        plain = context.socket(zmq.DEALER)
        guesser, member = (
            wire.make_socket(context, zmq.DEALER, secret, "relay") for secret in ("guess", SECRET)
        )
        guesser.curve_serverkey = member.curve_serverkey = wire.key_pair(SECRET, "hub")[0]
        with plain, guesser, member:
            assert [handshake(caller, port) for caller in (plain, guesser, member)] == [False, False, True]
            member.send_multipart([wire.VERSION, wire.BATCH, b"not JSON"])
            member.send_multipart([wire.VERSION, wire.CALL, b'{"call": "finish", "arguments": {}}'])
            assert "cannot be asked" in json.loads(member.recv())["error"]
    assert near.message("was dropped")
    near.wait_for_states("running", "running")


class Store(dict):
    """As much of PyTorch's store as ``introduce`` uses."""

    def set(self, key, value):
        self[key] = value.encode()

    def check(self, keys):
        return all(key in self for key in keys)

    def add(self, key, amount):
        if amount:
            self[key] = self.get(key, 0) + amount
        return self.get(key, 0)


def test_ranks_that_share_a_folder_open_no_link(start_job):
    job, store, stop = start_job(0, kind=kinds.LAUNCHED), Store(), threading.Event()
    link.introduce(job.folder, Store(), 0, 1, stop)
    first = threading.Thread(target=link.introduce, args=(job.folder, store, 0, 2, stop))
    first.start()
    link.introduce(job.folder, store, 1, 2, stop)
    first.join()
    assert not (job.folder.path / link.LINK).exists()


@pytest.mark.parametrize(
    ("address", "secret", "complaint"),
    [("node0", SECRET, "expected HOST:PORT"), ("node0:5000", "short", "needs NBFLIGHT_SECRET")],
)
def test_a_bad_link_setting_gets_one_line(monkeypatch, root, address, secret, complaint):
    monkeypatch.setenv("NBFLIGHT_MONITOR", address)
    monkeypatch.setenv("NBFLIGHT_SECRET", secret)
    with pytest.raises(FlightError, match=complaint):
        registry.join_job("key", "test", Settings())
    assert list(root.iterdir()) == []


def test_a_host_whose_name_has_only_an_ipv6_address(root, tmp_path):
    (tmp_path / "hosts").write_text("::1 node-0\n")
    script = f"ip link set lo up && mount --bind {tmp_path}/hosts /etc/hosts"
    isolated = ["unshare", "-rmn", "sh", "-c", f'{script} && exec "$@"', "sh"]
    if subprocess.run([*isolated, "ip", "-6", "route", "get", "::1"], check=False).returncode:
        pytest.skip("cannot make a network with IPv6 here")
    code = f"""
from tests.launch.support import job_in
from tests.monitor.support import Puppet
link = {{"NBFLIGHT_MONITOR": "node-0:29600", "NBFLIGHT_SECRET": {SECRET!r}}}
ranks = [Puppet("key", n, 2, environment=link | {{"NBFLIGHT_DIR": f"{root}/{{n}}"}}) for n in range(2)]
job_in("{root}/0").wait_for_states("running", "running")
"""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    subprocess.run([*isolated, sys.executable, "-c", code], env=environment, check=True)
