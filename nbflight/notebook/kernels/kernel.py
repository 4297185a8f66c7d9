"""The notebook's handle on one rank kernel: its process, its sockets and the request that it works on."""

from __future__ import annotations

import asyncio
import ctypes
import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, cast

import nest_asyncio2
import psutil
import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_client.session import Session

from nbflight.errors import FlightError
from nbflight.notebook.kernels.messages import Message, Prompt, Reply
from nbflight.protocol.requests import Answer, Argument, Call, CellInfo

_BATCH = 200  # Messages read at a time, so that one rank's flood holds up nothing else.
_LINGER_MS = 1000
_CONSULT_MS = 5000
_LOST_IDLE_S = 2.0
_CONSOLE_BYTES = 1 << 20
_KILL_PATIENCE_S = 10.0
_LOADER_WORKER = "pt_data_worker"  # What PyTorch names these processes.
# The rank imports from where the notebook does, and not first from its working directory.
_BOOT = (
    "import sys; del sys.path[0]; import json, os; "
    "sys.path[:] = json.loads(os.environ.pop('NBFLIGHT_PATH')); "
    "from nbflight.notebook.kernels.rank_kernel import main; main()"
)


@dataclass
class Request(Generic[Answer]):
    id: str
    what: str  # "cell 5", or the name of a call.
    reply: Reply | None = None
    buffers: Sequence[memoryview] = ()
    begun: bool = False
    drained: bool = False  # All its output has come.
    prompt: Prompt | None = None  # An input() that is yet to be answered.
    tracebacks: list[list[str]] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return self.reply is not None and self.drained

    @property
    def failed(self) -> bool:
        return self.reply is not None and self.reply["status"] != "ok"

    @property
    def result(self) -> Answer:
        assert self.reply is not None
        return cast("Answer", self.reply["result"])


class _Manager(AsyncKernelManager):
    @property
    def kernel_spec(self) -> KernelSpec:
        """This interpreter, whatever the installed kernels named "python3" point at."""
        return KernelSpec(argv=[sys.executable, "-c", _BOOT, "-f", "{connection_file}"], language="python")


class Kernel:
    def __init__(
        self, rank: int, folder: Path, environment: dict[str, str], context: zmq.Context[Any]
    ) -> None:
        self.rank = rank
        self.request: Request[Any] = Request("", "", reply={"status": "ok"}, drained=True)
        self.reaped = False
        self._last_message_at = time.monotonic()
        for stale in folder.glob(f"k{rank}[-.]*"):
            stale.unlink()
        # What C code writes goes to a file, where it outlives a crash and needs no GIL to be passed on.
        self._console = (folder / f"k{rank}.out").open("a+b", buffering=0)
        self._console_read = 0
        manager = self._start(folder / f"k{rank}", environment)
        self._process = manager.provisioner.process  # type: ignore[union-attr]
        self._manager = manager
        self._session = Session(key=manager.session.key)

        def connect(kind: int, port: int) -> zmq.Socket[bytes]:
            """jupyter_client 7's own sockets are all for asyncio."""
            socket: zmq.Socket[bytes] = context.socket(kind)
            socket.linger = _LINGER_MS
            socket.identity = self._session.bsession  # A prompt goes to the sender of the request.
            socket.connect(f"ipc://{manager.ip}-{port}")
            return socket

        self._shell = connect(zmq.DEALER, manager.shell_port)
        self._stdin = connect(zmq.DEALER, manager.stdin_port)
        self._control = connect(zmq.DEALER, manager.control_port)
        output = connect(zmq.SUB, manager.iopub_port)
        output.subscribe(b"")
        self.sockets = [output, self._shell, self._stdin]

    def _start(self, stem: Path, environment: dict[str, str]) -> _Manager:
        if len(os.fsencode(f"{stem}-1")) > zmq.IPC_PATH_MAX_LEN:
            raise FlightError(
                f"{stem.parent} is too long a path for sockets; set NBFLIGHT_DIR to a shorter one"
            )
        manager = _Manager(transport="ipc", ip=str(stem), connection_file=f"{stem}.json")
        environment = environment | {"NBFLIGHT_PATH": json.dumps(list(map(str, sys.path)))}
        # A rank is killed when the *thread* that started it ends, so it is started from this one, whose
        # own event loop is busy running the cell.
        with closing(asyncio.new_event_loop()) as loop:
            nest_asyncio2.apply(loop)
            loop.run_until_complete(
                manager.start_kernel(env=environment, stdout=self._console, stderr=self._console)
            )
        return manager

    @property
    def returncode(self) -> int | None:
        return self._process.poll()  # type: ignore[no-any-return]

    @property
    def busy(self) -> bool:
        return not self.request.done and self.returncode is None

    @property
    def free(self) -> bool:
        return self.request.done and self.returncode is None

    def execute(self, code: str, cell: CellInfo, allow_stdin: bool) -> Request[None]:
        switches = dict.fromkeys(("silent", "store_history", "stop_on_error"), False)
        content = {"code": code, "allow_stdin": allow_stdin, **switches}
        return self._ask("execute_request", content, f"cell {cell['number']}", metadata={"flight": cell})

    def call(
        self, call: Call[Argument, Answer], argument: Argument, buffers: Sequence[memoryview] = ()
    ) -> Request[Answer]:
        """Call one of the functions that ``rank_kernel`` offers."""
        content = {"name": call.name, "argument": argument}
        return self._ask("flight_request", content, call.name, buffers=list(buffers))

    def _ask(self, kind: str, content: Mapping[str, object], what: str, **parts: Any) -> Request[Any]:
        sent: Any = self._session.send(self._shell, kind, dict(content), **parts)
        self.request = Request(sent["header"]["msg_id"], what, drained=kind == "flight_request")
        return self.request

    def consult(self, kind: str, content: Mapping[str, object]) -> dict[str, Any] | None:
        """Jupyter's reply to a request such as completion, or None if it is late. The kernel must be free."""
        sent: Any = self._session.send(self._shell, kind, dict(content))
        while self._shell.poll(_CONSULT_MS):
            reply = self._session.recv(self._shell)[1]
            if reply and reply["parent_header"].get("msg_id") == sent["header"]["msg_id"]:
                return dict(reply["content"])
        return None

    def answer(self, line: str) -> None:
        self.request.prompt = None
        self._session.send(self._stdin, "input_reply", {"value": line})

    def receive(self) -> Iterator[Message]:
        """Bring the request up to date, and yield the output that has come."""
        for socket in self.sockets:
            for _ in range(_BATCH):
                message = self._session.recv(socket, copy=socket is not self._shell)[1]
                if message is None:
                    break
                self._last_message_at = time.monotonic()
                if message["parent_header"].get("msg_id") == self.request.id:
                    self._note(cast("Message", message))
                yield cast("Message", message)
        if self.request.reply is not None and time.monotonic() - self._last_message_at > _LOST_IDLE_S:
            self.request.drained = True
        if text := self._read_console():
            yield {"msg_type": "stream", "content": {"name": "console", "text": text}}

    def _note(self, message: Message) -> None:
        kind = message["msg_type"]
        content = message["content"]
        request = self.request
        if kind in ("execute_reply", "flight_reply"):
            request.reply = content
            request.buffers = message["buffers"]
            request.prompt = None
        elif kind == "execute_input":
            request.begun = True
        elif kind == "status" and content["execution_state"] == "idle":
            request.drained = True
        elif kind == "input_request":
            request.prompt = content
        elif kind == "error":
            request.tracebacks.append(content["traceback"])

    def _read_console(self) -> str:
        if self._console.closed:
            return ""
        descriptor = self._console.fileno()
        size = os.fstat(descriptor).st_size
        start = max(self._console_read, size - _CONSOLE_BYTES)
        data = os.pread(descriptor, max(size - start, 0), start)
        left_out = "... earlier output left out ...\n" if start > self._console_read else ""
        self._console_read = size
        if size > _CONSOLE_BYTES:  # The job's folder is in memory.
            self._console_read = self._console.truncate(0)
        return left_out + data.decode(errors="replace")

    def interrupt(self) -> None:
        if self.returncode is None:
            pid = self._process.pid
            _interrupt_children(pid, group=pid)
            # To its main thread. Sent to the process, another thread can take it, and a sleep then goes on.
            ctypes.CDLL(None).tgkill(pid, pid, signal.SIGINT)

    def ask_to_exit(self) -> None:
        self._session.send(self._control, "shutdown_request", {"restart": False})

    def reap(self) -> None:
        """Its process has ended, so end what it has left, such as a loader's workers."""
        self._kill()
        self.reaped = True

    def close(self) -> None:
        """Kill it, with whatever it has started."""
        self._kill()
        deadline = time.monotonic() + _KILL_PATIENCE_S
        while self.returncode is None and time.monotonic() < deadline:
            time.sleep(0.01)
        for socket in (*self.sockets, self._control):
            socket.close(linger=0)
        self.sockets = []
        self._manager.cleanup_connection_file()
        self._manager.context.destroy(linger=0)
        self._console.close()

    def _kill(self) -> None:
        if not self.reaped:  # Long after its end, its process id may be another's.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _interrupt_children(pid: int, group: int) -> None:
    """As Ctrl-C does, but sparing a DataLoader's workers: a loader whose persistent ones end is useless."""
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            with suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(child.pid) == group and child.name() != _LOADER_WORKER:
                    _interrupt_children(child.pid, group)
                    child.send_signal(signal.SIGINT)
