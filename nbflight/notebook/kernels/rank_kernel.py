"""What runs in a rank's process: an IPython kernel that numbers cells as the notebook does.

``notebook_rank`` is imported late, so that a failure to import torch is reported as the answer to JOIN.
"""

# The methods that it extends have no annotations.
# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any

from ipykernel import kernelapp
from ipykernel.compiler import XCachingCompiler
from ipykernel.iostream import IOPubThread, OutStream
from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell

from nbflight.errors import Aborted, FlightError
from nbflight.notebook.kernels import transfer
from nbflight.notebook.kernels.messages import Reply
from nbflight.notebook.output.failures import concise, last_line
from nbflight.protocol import requests
from nbflight.protocol.requests import Answer, Argument, Call
from nbflight.recording.user_code import is_user_file

_PR_SET_PDEATHSIG = 1
# Operations that nbflight issues are then shown as coming from here, and not from the kernel's event loop.
_CALL = compile("call()", "%flight", "eval")


def main() -> None:
    _die_with_notebook()
    _do_without_debugpy()
    kernelapp.IOPubThread = _Publisher  # type: ignore[attr-defined, assignment]
    app = RankApp.instance(
        kernel_class=RankKernel, outstream_class=f"{__name__}.RankStream", capture_fd_output=False
    )
    # Out[] would keep every tensor that a cell ended with, and its GPU memory.
    app.initialize([*sys.argv[1:], "--HistoryManager.enabled=False", "--InteractiveShell.cache_size=0"])
    # IPython's hook would have a fork send its traceback over the rank's sockets.
    os.register_at_fork(after_in_child=lambda: setattr(sys, "excepthook", sys.__excepthook__))
    # By this, Lightning and others take a process for a prompt, where no script's strategy can work.
    vars(sys).pop("ps1", None)
    app.start()


class RankApp(kernelapp.IPKernelApp):
    """IPython's configuration is meant for the notebook's kernel. Colab's even names another kernel class."""

    def load_config_file(self, *_: object, **__: object) -> None:
        pass

    def init_code(self) -> None:
        pass


def _die_with_notebook() -> None:
    """Linux does it for us, so it works on a rank that is suspended or holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ["JPY_PARENT_PID"]):
        os._exit(1)


def _do_without_debugpy() -> None:
    """No front end can reach it here. It is slow to import, and it makes ``breakpoint()`` do nothing."""
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    import_module("ipykernel.debugger")
    del sys.modules["debugpy"]
    sys.breakpointhook = sys.__breakpointhook__  # ipykernel 6.17 has imported it already.


class _Publisher(IOPubThread):
    """ipykernel's own opens a TCP port for the output of forks."""

    def __init__(self, socket: Any, **options: Any) -> None:
        super().__init__(socket, **options | {"pipe": False})


class RankStream(OutStream):
    """Forks and subprocesses write to the plain descriptors, which the notebook reads too."""

    _owner = os.getpid()

    def fileno(self) -> int:
        return 1 if self.name == "stdout" else 2

    def write(self, string: str) -> int | None:  # type: ignore[override]
        if os.getpid() == self._owner:
            return super().write(string)
        os.write(self.fileno(), string.encode(errors="replace"))
        return len(string)

    def flush(self) -> None:
        if os.getpid() == self._owner:
            super().flush()


class _CellCompiler(XCachingCompiler):
    code = ""  # The notebook's cell, as opposed to one that a magic runs within it.

    def get_code_name(self, raw_code: str, code: str, number: int) -> str:
        return (
            f"<cell {number}>"
            if raw_code is self.code
            else str(super().get_code_name(raw_code, code, number))
        )


class RankShell(ZMQInteractiveShell):
    is_rank = True
    compile: _CellCompiler
    first_line = 1  # Of the cell's code, in the editor.
    failure: BaseException | None = None
    _interruptible = False
    _interrupted = False

    def init_instance_attrs(self) -> None:
        super().init_instance_attrs()
        self.compile = _CellCompiler()

    def expect(self, code: str, number: int, first_line: int) -> None:
        self.compile.code = code
        self.execution_count = number
        self.first_line = first_line
        self._last_traceback = None
        self.last_execution_result = None

    def transform_cell(self, raw_cell: str) -> str:
        code = str(super().transform_cell(raw_cell))
        if raw_cell is not self.compile.code:
            return code
        stripped_lines = raw_cell.removesuffix(raw_cell.lstrip()).count("\n")
        return "\n" * (self.first_line - 1 + stripped_lines) + code

    def listen_for_interrupts(self) -> None:
        self._interrupted = False
        signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, _number: int, frame: FrameType | None) -> None:
        """Interrupts only the cell's code. In the kernel's own, it would lose the reply to the notebook."""
        self._interrupted = True
        if self._interruptible:
            from nbflight.rank import notebook_rank

            notebook_rank.interrupt(frame)

    async def run_ast_nodes(self, nodelist: Any, cell_name: str, *arguments: Any, **options: Any) -> Any:
        from nbflight.rank import notebook_rank

        running = super().run_ast_nodes(nodelist, cell_name, *arguments, **options)
        if self._interruptible:  # A cell within the cell.
            return await running
        try:
            try:
                self._interruptible = True
                if self._interrupted:
                    raise KeyboardInterrupt
                if not (failed := await running):
                    notebook_rank.finish_cell()
            finally:
                self._interruptible = False
                running.close()
        except BaseException as error:
            options["result"].error_in_exec = concise(error)
            self.showtraceback()
            return True
        return failed

    def showtraceback(self, *arguments: Any, **options: Any) -> None:
        _, error, traceback = sys.exc_info()
        _drop_own_frames(traceback)
        _release_connections(traceback)
        if not isinstance(error, Aborted):  # The notebook reports an abort, once.
            super().showtraceback(*arguments, **options)
        else:
            _keep_for_debugger(error, traceback)


def _keep_for_debugger(error: BaseException, traceback: TracebackType | None) -> None:
    """``%debug`` opens on the last frame, which should be the user's and not the blocked call's."""
    last_of_user = entry = traceback
    while entry is not None:
        last_of_user = entry if is_user_file(entry.tb_frame.f_code.co_filename) else last_of_user
        entry = entry.tb_next
    if last_of_user is not None:
        last_of_user.tb_next = None
    vars(sys).update(last_type=type(error), last_value=error, last_exc=error, last_traceback=traceback)


def _drop_own_frames(traceback: TracebackType | None) -> None:
    """The tap lies between the user's call and PyTorch's error, and explains neither."""
    while traceback is not None and (inner := traceback.tb_next) is not None:
        if inner.tb_frame.f_globals.get("__name__", "").startswith(("nbflight.rank.", __name__)):
            traceback.tb_next = inner.tb_next
        else:
            traceback = inner


def _release_connections(traceback: TracebackType | None) -> None:
    """A traceback is kept for %debug. If it held a half-used connection, a loader's worker would wait on
    that for ever. Nor must it keep alive the workers that a loader has given up."""
    for frame, _ in walk_tb(traceback):
        if frame.f_globals.get("__name__", "").startswith(
            ("multiprocessing.", "torch.utils.data.dataloader")
        ):
            with suppress(RuntimeError):  # It is still running.
                frame.clear()


class RankKernel(IPythonKernel):
    shell: RankShell
    shell_class = RankShell
    msg_types = [*IPythonKernel.msg_types, "flight_request"]  # noqa: RUF012

    def pre_handler_hook(self) -> None:
        super().pre_handler_hook()
        self.shell.listen_for_interrupts()

    async def do_execute(self, code: str, silent: bool, *arguments: Any, **options: Any) -> Any:
        from nbflight.rank import notebook_rank

        cell: requests.CellInfo = self.get_parent("shell")["metadata"]["flight"]
        self.shell.expect(code, cell["number"], cell["first_line"])
        notebook_rank.begin_cell(cell["number"], cell["id"], cell["source"])
        reply = await super().do_execute(code, silent, *arguments, **options)
        result = self.shell.last_execution_result
        notebook_rank.end_cell(result and (result.error_before_exec or result.error_in_exec))
        return reply

    async def flight_request(self, stream: Any, identity: Any, request: dict[str, Any]) -> None:
        content = request["content"]
        buffers: list[Any] = request["buffers"]
        try:
            call = partial(self._handlers(buffers)[content["name"]], content["argument"])
            reply = Reply(status="ok", result=eval(_CALL, {"call": call}))
        except BaseException as error:
            message = (
                str(error) if isinstance(error, FlightError) else last_line(type(error).__name__, str(error))
            )
            reply = Reply(status="error", message=message, names_rank=isinstance(error, requests.JoinError))
            reply["gpu_is_unusable"] = isinstance(error, requests.UnusableGpuError)
        sys.stdout.flush()
        sys.stderr.flush()
        self.session.send(stream, "flight_reply", dict(reply), request, ident=identity, buffers=buffers)  # type: ignore[union-attr]

    def _handlers(self, buffers: list[Any]) -> dict[str, Callable[[Any], object]]:
        """``buffers`` came with the request, and is left holding what goes with the reply."""
        received = buffers.copy()
        buffers.clear()
        from nbflight.rank import notebook_rank

        shell = self.shell
        handlers: dict[str, Callable[[Any], object]] = {}

        def offer(call: Call[Argument, Answer], handler: Callable[[Argument], Answer]) -> None:
            handlers[call.name] = handler

        offer(requests.JOIN, lambda request: notebook_rank.join(request, shell.user_ns))
        offer(requests.SIT_OUT, notebook_rank.sit_out)
        offer(requests.COUNTS, lambda _: notebook_rank.counts())
        offer(requests.SURVEY, lambda _: notebook_rank.survey())
        offer(requests.RECOVER, notebook_rank.recover)
        offer(requests.REPAIR, notebook_rank.repair)
        offer(requests.CHECK, lambda _: notebook_rank.check())
        offer(requests.SWITCH_CHECKS, notebook_rank.switch_checks)
        offer(requests.PACK, lambda names: buffers.extend(transfer.pack(shell, names)))
        offer(requests.UNPACK, lambda _: shell.push(transfer.unpack(shell, received)))
        return handlers
