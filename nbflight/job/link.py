"""How the hosts of a job find each other. A host is the ranks that share a job folder.

The outcome is a file in each folder that tells its monitor to be the hub, a relay, or a limited relay.
Ranks import this module, so it needs neither NumPy nor ZeroMQ.
"""

from __future__ import annotations

import hashlib
import json
import os
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Literal, Protocol, TypedDict

from nbflight.errors import FlightError
from nbflight.job import user_key
from nbflight.job.folder import JobFolder, JsonFile


class Link(TypedDict, total=False):
    """The part that a host's monitor plays. It is empty if the job has one host."""

    role: Literal["hub", "relay", "limited", "by rank"]  # "by rank": the hub if it has rank 0.
    hosts: list[str]  # Names of the hub's host, to be tried in turn.
    port: int
    secret: str
    ticket: str  # What the store holds. It admits a limited link.
    hub_key: str  # For a limited link, which cannot derive it.
    problem: str  # Why this host has no key.


class _Port(TypedDict, total=False):
    port: int
    key: str  # The hub's public key.


class _Invitation(_Port):
    name: str
    ticket: str
    check: str


class Store(Protocol):
    """What is needed of PyTorch's store."""

    def set(self, key: str, value: str, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...


LINK = JsonFile[Link]("link.json")
PORT = JsonFile[_Port]("port.json")  # Written by the hub once it listens.
# torchrun's store outlives an attempt, and hosts count their restarts differently. So rank 0 numbers them.
_ROUND = "nbflight/round"
LOOPBACK = ("localhost", "127.0.0.1", "::1")


def from_environment() -> Link:
    """The link that NBFLIGHT_MONITOR and NBFLIGHT_SECRET describe, or nothing."""
    address = os.environ.get("NBFLIGHT_MONITOR", "").strip()
    secret = user_key.from_environment()
    if not address:
        return {}
    name, _, port = address.rpartition(":")
    if not name or not port.isdecimal() or not 0 < int(port) < 65536:
        raise FlightError(
            f"NBFLIGHT_MONITOR={address!r} cannot be used: expected HOST:PORT, of rank 0's host"
        )
    if not secret:
        raise FlightError(
            f"NBFLIGHT_MONITOR needs NBFLIGHT_SECRET, of at least {user_key.MIN_SECRET} random characters"
        )
    return {"role": "by rank", "hosts": [name.strip("[]")], "port": int(port), "secret": secret}


def wanted(folder: JobFolder, ranks: list[int]) -> Link:
    """In the monitor: the link that it should have, given the ranks of its host."""
    described = folder.read(LINK)
    if described.get("role") != "by rank":
        return described
    return described | {"role": "hub" if 0 in ranks else "relay"} if ranks else {}


def introduce(folder: JobFolder, store: Store, rank: int, world_size: int, stop: threading.Event) -> None:
    """In each rank, once the world stands: link the monitors if the ranks do not all share one folder."""
    if world_size < 2 or folder.read(LINK).get("role") == "by rank":
        return
    try:
        if rank == 0:
            _invite(folder, store, _keys(store.add(_ROUND, 1)), world_size, stop)
        else:
            _answer(folder, store, rank, stop)
    except (RuntimeError, OSError):
        return  # The store or the folder has gone, and so has the job.


def _keys(round_: int) -> dict[str, str]:
    return {name: f"nbflight/{round_}/{name}" for name in ("folder", "heard", "elsewhere", "hub", "seen")}


def _until(condition: Callable[[], object], stop: threading.Event) -> bool:
    pause_s = 0.01
    while not condition():
        if stop.wait(pause_s):
            return False
        pause_s = min(1.3 * pause_s, 2.0)
    return True


def _invite(
    folder: JobFolder, store: Store, keys: dict[str, str], world_size: int, stop: threading.Event
) -> None:
    store.set(keys["folder"], folder.id)
    elsewhere = [keys["elsewhere"]]
    _until(lambda: store.check(elsewhere) or store.add(keys["heard"], 0) >= world_size - 1, stop)
    if stop.is_set() or not store.check(elsewhere):
        return
    hub = folder.read(LINK)
    if hub.get("role") != "hub":
        # The store is open to anyone, so it gets only the ticket. The secret also needs the user's key.
        ticket = os.urandom(32).hex()
        secret, problem = _secret_for(ticket)
        hosts = _hosts(socket.gethostname())
        hub = Link(role="hub", hosts=hosts, port=0, ticket=ticket, secret=secret, problem=problem)
        folder.write(LINK, hub)
    if _until(lambda: folder.read(PORT), stop):
        invitation = {"name": socket.gethostname(), "ticket": hub["ticket"], "check": _check(hub["secret"])}
        store.set(keys["hub"], json.dumps({**invitation, **folder.read(PORT)}))


def _answer(folder: JobFolder, store: Store, rank: int, stop: threading.Event) -> None:
    """A round that this rank has seen before, or that another has followed, is of an earlier attempt."""
    round_ = 0
    while _until(partial(_is_past, store, round_), stop):
        round_ = store.add(_ROUND, 0)
        keys = _keys(round_)
        if store.add(f"{keys['seen']}/{rank}", 1) > 1 or not _comes(store, round_, keys["folder"], stop):
            continue
        if bytes(store.get(keys["folder"])).decode() == folder.id:
            store.add(keys["heard"], 1)
            return
        store.set(keys["elsewhere"], "1")
        if _comes(store, round_, keys["hub"], stop):
            wanted = _accept(json.loads(store.get(keys["hub"])))
            if wanted["ticket"] != folder.read(LINK).get("ticket"):
                folder.write(LINK, wanted)
            return


def _is_past(store: Store, round_: int) -> bool:
    return store.add(_ROUND, 0) > round_


def _comes(store: Store, round_: int, key: str, stop: threading.Event) -> bool:
    """Waits for the key. False if rank 0 begins another round instead."""
    return _until(lambda: store.check([key]) or _is_past(store, round_), stop) and store.check([key])


def _accept(invitation: _Invitation) -> Link:
    """Anyone may have written the invitation. Only one made with this user's key gives a full link."""
    ticket = str(invitation["ticket"])
    secret, problem = _secret_for(ticket)
    place = Link(hosts=_hosts(str(invitation["name"])), port=int(invitation["port"]), ticket=ticket)
    if _check(secret) == invitation["check"]:
        return place | {"role": "relay", "secret": secret}
    return place | {
        "role": "limited",
        "secret": ticket,
        "hub_key": str(invitation["key"]),
        "problem": problem,
    }


def _secret_for(ticket: str) -> tuple[str, str]:
    """The job's secret. Without a key, one that no other host has, and the reason."""
    try:
        return user_key.derive("link", ticket), ""
    except FlightError as error:
        return os.urandom(32).hex(), str(error)


def _check(secret: str) -> str:
    return hashlib.sha256(f"nbflight check {secret}".encode()).hexdigest()


def how_to_link_fully(wanted: Link) -> str:
    problem = f"On this host, {wanted['problem']}. " if wanted.get("problem") else ""
    return f"{problem}For a full link, give all hosts the same {user_key.PATH} or NBFLIGHT_SECRET."


def _hosts(name: str) -> list[str]:
    """MASTER_ADDR is known to be reachable, and is rank 0's host under torchrun and most other launchers."""
    master = os.environ.get("MASTER_ADDR", "").strip("[]")
    return [master] if master in LOOPBACK else list(dict.fromkeys(filter(None, (master, name))))
