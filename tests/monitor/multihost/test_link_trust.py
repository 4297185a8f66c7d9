"""Hosts that meet through the store: what the same key gives them, and how little the store alone does."""

import json
import os
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import zmq

import nbflight
from nbflight.errors import FlightError
from nbflight.job import kinds, link, registry, user_key
from nbflight.job.settings import Settings
from nbflight.monitor.local.host import Batch
from nbflight.monitor.multihost import wire
from nbflight.protocol.messages import blank_about, blank_status
from nbflight.recording.ring import layout
from nbflight.recording.ring.reader import RingUpdate
from tests.launch.support import job_in
from tests.monitor.multihost.test_hosts import Store, operations
from tests.monitor.support import Job
from tests.support.waiting import wait_for

RAISE = "all_reduce(); session.status.raised(raised_in('private.py'))"
PRIVATE = """
def load(private_variable): raise ValueError("private words")
load(313373133)
"""


class Hosts:
    """Each host has one rank, its own jobs and the home folder that it is given."""

    def __init__(self, puppets, root, monkeypatch):
        self._puppets, self._root, self._monkeypatch = puppets, root, monkeypatch
        self.store = Store({"nbflight/1/elsewhere": b"1"})
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        Path("private.py").write_text(PRIVATE)

    def start(self, rank, home, **settings):
        Path(home).mkdir(exist_ok=True)
        self._monkeypatch.setenv("HOME", str(Path(home).absolute()))
        environment = {
            "NBFLIGHT_DIR": str(self._root / str(rank)),
            "NBFLIGHT_STALL_AFTER": "1",
            "NBFLIGHT_DUMP_PREFIX": f"host{rank}/",
        }
        ranks = self._puppets("key", [rank], 2, environment=environment | settings)
        job = job_in(self._root / str(rank))
        job.ranks = ranks
        return job

    def join(self, rank, home, **settings):
        job = self.start(rank, home, **settings)
        link.introduce(job.folder, self.store, rank, 2, threading.Event())
        return job

    @property
    def invitation(self):
        return json.loads(self.store["nbflight/1/hub"])


@pytest.fixture
def hosts(puppets, root, monkeypatch):
    return Hosts(puppets, root, monkeypatch)


@pytest.mark.parametrize("shared", ["home", "NBFLIGHT_SECRET"])
def test_the_same_key_gives_a_full_link_and_never_enters_the_store(hosts, shared, monkeypatch):
    if shared != "home":
        monkeypatch.setenv(shared, "a secret of some length")
    near, far = hosts.join(0, "home"), hosts.join(1, "home" if shared == "home" else "other")
    far.ranks[0].start("hang()")
    assert far.finding("missing")["locations"][0]["source"]
    assert far.client.abort()["stuck"] == []
    key = os.environ.get(shared) or Path("home/.nbflight/key").read_text()
    assert not any(secret in repr(hosts.store) for secret in (key, near.folder.read(link.LINK)["secret"]))


def test_without_the_key_operations_are_diagnosed_and_no_order_passes(hosts):
    near, far = hosts.join(0, "home"), hosts.join(1, "other")
    far.ranks[0].start("hang()")
    finding = near.finding("missing")
    assert (finding["culprits"], finding["waiting"]) == ([0], [1])
    assert all("NBFLIGHT_SECRET" in job.message("does not have") for job in (near, far))

    (stuck,) = near.client.abort()["stuck"]
    assert (stuck["rank"], "nbflight abort" in stuck["why"]) == (1, True)
    assert not Path("aborted-1").exists()
    assert far.client.abort()["stuck"] == []
    assert [len(job.ranks[0].ask("caught")) for job in (near, far)] == [1, 1]


def test_without_the_key_no_source_variable_or_message_is_sent(hosts):
    """Here the test plays the hub, with an invitation of its own."""
    far = hosts.start(1, "home")
    far.ranks[0].do(RAISE)
    with zmq.Context() as context, wire.make_socket(context, zmq.ROUTER, "any", "hub") as hub:
        hub.curve_server = True
        port, key = hub.bind_to_random_port("tcp://127.0.0.1"), wire.key_pair("any", "hub")[0].decode()
        invitation = {"name": "localhost", "port": port, "key": key, "ticket": "any", "check": ""}
        hosts.store.add("nbflight/round", 1)
        hosts.store.set("nbflight/1/folder", "another")
        hosts.store.set("nbflight/1/hub", json.dumps(invitation | {"role": "relay", "secret": "any"}))
        link.introduce(far.folder, hosts.store, 1, 2, threading.Event())
        orders = {"host_orders": {"end": True}, "messages": [{"n": 1, "text": "forged", "kind": "event"}]}
        heard = b""
        for _ in range(12):
            sender, *frames = hub.recv_multipart()
            heard += b"".join(frames)
            times = dict.fromkeys(("asked_ns", "received_ns", "sent_ns"), time.time_ns())
            hub.send_multipart([sender, json.dumps({"session": "s"} | times | orders).encode()])
    assert all(word in heard for word in (b"all_reduce", b"ValueError", b"private.py"))
    assert not any(
        word in heard for word in (b"313373133", b"private_", b"private ", b"load(", bytes(Path.cwd()))
    )
    assert far.ranks[0].ask("1") == 1
    assert "forged" not in repr(far.client.status()["messages"])
    assert nbflight.load(far.client.dump()).ranks[1].locals == {"private_variable": "313373133"}


class Peer:
    """It has what the store holds, and sends what it likes."""

    def __init__(self, context, invitation):
        self.socket = wire.make_socket(context, zmq.DEALER, invitation["ticket"], "relay")
        self.socket.curve_serverkey = invitation["key"].encode()
        self.socket.connect(f"tcp://127.0.0.1:{invitation['port']}")
        self.session, self.number = "", 0

    def ask(self, *frames):
        self.socket.send_multipart([wire.VERSION, *frames])
        return json.loads(self.socket.recv())

    def send(self, batch):
        self.number += 1
        header = wire.Header("folder", "peer", "relay", self.session, self.number, 0, 0, 0)
        reply = self.ask(wire.BATCH, json.dumps(header._asdict()).encode(), *wire.pack(batch))
        self.session = reply["session"]
        return reply


def ring_of(key, rank, world_size=2, entries=(), **status):
    about = blank_about(rank, world_size) | {"attempt": 9, "pid": 1}
    status = blank_status() | status
    return key, RingUpdate(
        about, status, list(entries), np.zeros((0, layout.RECORD_WORDS), np.int64), 0, 0, 0
    )


def test_a_peer_with_only_the_ticket_learns_nothing_and_starts_nothing(hosts):
    near = hosts.join(0, "home", NBFLIGHT_ON_TIMEOUT="end")
    near.ranks[0].do("all_reduce(times=3)")
    with zmq.Context() as context, (peer := Peer(context, hosts.invitation)).socket:
        for call in ("status", "dump", "view", "abort", "seal", "desync", "mark"):
            request = json.dumps({"call": call, "arguments": {"reason": "", "end": True}}).encode()
            assert peer.ask(wire.CALL, request) == {"error": "a limited link takes no calls"}
        peer.send(Batch())
        peer.send(
            Batch(
                [ring_of("bad", 1, entries=[(0, {"type": "group", "fields": {"name": "0", "ranks": [7]}})])]
            )
        )
        mark = {"type": "mark", "kind": "abort", "time_ns": 1, "text": "forged", "number": 5}
        rings = [ring_of("a", 0), ring_of("b", 2, 3), ring_of("c", 1, entries=[(0, mark)], error="forged")]
        peer.send(Batch(rings, piped=[0], warnings=["forged"]))
        assert near.states() == ["running", "running"]
        assert set(peer.send(Batch())) == {"session", "asked_ns", "received_ns", "sent_ns"}
    near.wait_for_states("running", "unreachable")
    status = near.client.status()
    assert (status["job"]["attempt"], status["abort"], status["dumps"]) == (0, None, [])
    assert operations(near) == [3, 0]
    assert "forged" not in repr(status)
    assert nbflight.load(near.client.dump()).epoch == 0


def test_a_fault_that_rests_on_a_limited_link_is_reported_and_ends_nothing(hosts):
    near, far = hosts.join(0, "home"), hosts.join(1, "other")
    near.ranks[0].do("all_reduce(size=4)")
    far.ranks[0].do("all_reduce(size=9)")
    assert near.finding("mismatch")["proven"]
    wait_for(lambda: near.dumps("fault"), "its dump")
    assert near.client.status()["abort"] is None


def test_a_limited_host_that_restarts_first_joins_the_next_attempt(hosts, puppets, monkeypatch):
    both = []
    for rank in range(2):
        Path(f"home{rank}").mkdir()
        monkeypatch.setenv("HOME", str(Path(f"home{rank}").absolute()))
        folder = registry.create_job("test", kinds.LAUNCHED, Settings(on_fault="report"))
        both.append(Job(folder, puppets(folder.path, [rank], 2)))
        link.introduce(folder, hosts.store, rank, 2, threading.Event())
        both[-1].ranks[0].do("all_reduce(times=5)")
    near, far = both
    wait_for(lambda: operations(near) == [5, 5], "the first attempt")

    far.ranks[0].kill()
    assert near.finding("dead")["culprits"] == [1]
    puppets(far.folder.path, [1], 2)[0].do("all_reduce(times=2)")
    wait_for(lambda: operations(far) == [0, 2], "its own monitor to see the restart")
    assert near.client.status()["job"]["attempt"] == 0
    near.ranks[0].kill()
    puppets(near.folder.path, [0], 2)[0].do("all_reduce(times=2)")
    wait_for(lambda: operations(near) == [2, 2], "the second attempt")
    for job in both:
        job.client.stop()


def test_processes_that_make_the_key_at_once_get_the_same(tmp_path):
    code = "from nbflight.job import user_key; input(); print(user_key.derive('link', 'ticket'))"
    options = {
        "env": os.environ | {"HOME": str(tmp_path)},
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
    }
    makers = [subprocess.Popen([sys.executable, "-c", code], bufsize=0, **options) for _ in range(6)]
    for maker in makers:
        maker.stdin.write(b"\n")
    (derived,) = {maker.communicate()[0] for maker in makers}
    assert len(derived.strip()) == 64
    (key,) = (tmp_path / ".nbflight").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (key.parent, key)] == [0o700, 0o600]


@pytest.mark.parametrize(
    ("mode", "text", "why"), [(0o644, "k" * 64, "open to other"), (0o600, "", "too short")]
)
def test_a_key_that_is_no_secret_gives_a_limited_link(hosts, mode, text, why):
    key = Path("home/.nbflight/key")
    key.parent.mkdir(parents=True)
    key.write_text(text)
    key.chmod(mode)
    near, far = hosts.join(0, "home"), hosts.join(1, "home")
    assert all(why in job.message("does not have") for job in (near, far))
    with pytest.raises(FlightError, match=why):
        user_key.derive("link", "ticket")


@pytest.mark.parametrize("shared", ["home", "NBFLIGHT_SECRET", "nothing"])
def test_another_host_runs_code_only_under_the_users_own_secret(hosts, shared, monkeypatch):
    if shared == "NBFLIGHT_SECRET":
        monkeypatch.setenv(shared, "a secret of some length")
    near, far = hosts.join(0, "home"), hosts.join(1, "home" if shared == "home" else "other")
    near.wait_for_states("running", "running")
    for job in (near, far):
        job.ranks[0].do("limits = {'steps': 7}")

    def ask(job, expression, rank):
        def answer():
            inspected = job.client.inspect(expression, [rank])
            text = (inspected["values"] or inspected["unanswered"])[0]["text"]
            return "has not answered" not in text and text

        return wait_for(answer, "an answer")

    touch = "Path('ran').touch()"
    if shared == "nothing":
        assert (
            ask(near, "limits['steps']", 1) == ask(near, touch, 1) == "its host does not have this host's key"
        )
        assert ask(far, touch, 0) == "it is not recorded"
    else:
        assert ask(near, "limits['steps']", 1) == ask(far, "limits['steps']", 0) == "7"
        answers = {ask(near, touch, 1).partition(":")[0], ask(far, touch, 0).partition(":")[0]}
        assert answers == {"PermissionError" if shared == "home" else "None"}
    assert Path("ran").exists() == (shared == "NBFLIGHT_SECRET")


def test_hosts_meet_again_after_a_restart_that_they_count_differently(hosts, root):
    for attempt, counts in enumerate([("0", "0"), ("1", "0"), ("1", "2")], 1):
        hosts.store[f"nbflight/{attempt}/elsewhere"] = b"1"
        near, far = (hosts.start(rank, "home", TORCHELASTIC_RESTART_COUNT=counts[rank]) for rank in (0, 1))
        early = threading.Thread(
            target=link.introduce, args=(far.folder, hosts.store, 1, 2, threading.Event())
        )
        early.start()  # The store still holds the last attempt's invitation.
        link.introduce(near.folder, hosts.store, 0, 2, threading.Event())
        early.join()
        far.ranks[0].start("hang()")
        assert near.finding("missing")["summary"].startswith("Rank 0 has not called")
        for job in (near, far):
            job.ranks[0].kill()
            job.client.stop()
