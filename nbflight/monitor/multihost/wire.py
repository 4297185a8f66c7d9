"""What relays and the hub send each other: JSON and arrays of integers, over ZeroMQ CURVE."""

from __future__ import annotations

import hashlib
import json
import socket
from dataclasses import asdict
from typing import Any, NamedTuple, TypedDict

import numpy as np
import zmq
from zmq.utils import z85

from nbflight.errors import FlightError
from nbflight.job.messages import Message
from nbflight.monitor.local.host import Batch
from nbflight.monitor.local.probes import NativeStack
from nbflight.protocol.codec import from_json
from nbflight.recording.collector.rank_process import Health
from nbflight.recording.ring import layout
from nbflight.recording.ring.reader import RingUpdate

VERSION = b"nbflight-2"
BATCH, CALL = b"batch", b"call"
MAX_MESSAGE_BYTES = 1 << 30
# The fields of a RingUpdate that travel as JSON, when nothing is new.
_NO_TEXTS: dict[str, Any] = {"entries": [], "lost": 0} | dict.fromkeys(
    ("about", "status", "snapshot", "answer", "values")
)


class Header(NamedTuple):
    """What a relay says of itself with each batch."""

    folder: str
    host: str
    relay: str  # Differs from process to process.
    session: str  # The hub that has had its earlier batches.
    number: int
    heard: int  # The hub's latest message that it has.
    offset_ns: int
    asked_ns: int


class Times(TypedDict):
    session: str
    asked_ns: int
    received_ns: int
    sent_ns: int


class BatchReply(Times, total=False):
    """The hub's answer to a batch. A limited link gets neither of these two."""

    host_orders: dict[str, Any]  # The fields of HostOrders.
    messages: list[Message]


def header(frame: bytes) -> Header:
    return from_json(json.loads(frame), Header)


def key_pair(secret: str, role: str) -> tuple[bytes, bytes]:
    """Both sides derive both pairs, so only holders of the job's secret can play either."""
    private = z85.encode(
        hashlib.sha256(f"nbflight {role} {secret}".encode(errors="surrogateescape")).digest()
    )
    return zmq.curve_public(private), private


def make_socket(
    context: zmq.Context[zmq.Socket[bytes]], kind: int, secret: str, role: str
) -> zmq.Socket[bytes]:
    if not zmq.has("curve"):
        raise FlightError("this pyzmq was built without CURVE, so each host is watched on its own")
    made: zmq.Socket[bytes] = context.socket(kind)
    made.linger = 0
    made.maxmsgsize = MAX_MESSAGE_BYTES
    made.ipv6 = False
    made.curve_publickey, made.curve_secretkey = key_pair(secret, role)
    return made


def needs_ipv6(host: str) -> bool:
    """True for an IPv6 address, and for a name that has no other."""
    try:
        return all(family == socket.AF_INET6 for family, *_ in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError):
        return ":" in host


def endpoint(made: zmq.Socket[bytes], host: str, port: int) -> str:
    made.ipv6 = needs_ipv6(host)
    return f"tcp://[{host}]:{port or '*'}" if ":" in host else f"tcp://{host}:{port or '*'}"


def pack(batch: Batch) -> list[bytes]:
    """The frames of a batch. Rings with nothing new but their heartbeats cost three integers and a key."""
    updates = [update for _, update in batch.updates]
    texts = {
        index: {name: getattr(update, name) for name in _NO_TEXTS}
        for index, update in enumerate(updates)
        if any(getattr(update, name) for name in _NO_TEXTS)
    }
    described = vars(batch) | {
        "updates": [key for key, _ in batch.updates],
        "texts": texts,
        "health": {key: asdict(health) for key, health in batch.health.items()},
    }
    counts = np.array(
        [(len(update.records), update.heartbeat_ns, update.watchdog_ns) for update in updates], "<i8"
    )
    return [
        json.dumps(described).encode(),
        counts.tobytes(),
        b"".join(update.records.tobytes() for update in updates),
    ]


def unpack(frames: list[bytes]) -> Batch:
    described = json.loads(frames[0])
    counts = np.frombuffer(frames[1], "<i8").reshape(-1, 3).tolist()
    records = np.frombuffer(frames[2], "<i8").reshape(-1, layout.RECORD_WORDS)
    texts, updates, start = described.pop("texts"), [], 0
    for index, (key, (count, beat, stamp)) in enumerate(zip(described["updates"], counts, strict=True)):
        rows = records[start : start + count]
        fields = _NO_TEXTS | texts.get(str(index), {})
        updates.append((key, RingUpdate(records=rows, heartbeat_ns=beat, watchdog_ns=stamp, **fields)))
        start += count
    health = {key: Health(**fields) for key, fields in described["health"].items()}
    native = [NativeStack(*row) for row in described["native"]]
    return Batch(**described | {"updates": updates, "health": health, "native": native})
