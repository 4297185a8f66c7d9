"""Drives a real notebook kernel, as a front end would.

with Notebook(tmp_path) as notebook:
    notebook.start_ranks(3, backend)
    cell = notebook.begin("%%ranks\\nif rank: dist.barrier()")
    cell.wait_for_text("never called")
    notebook.monitor().abort()
    assert cell.wait().error_name == "Aborted"
"""

import ast
import os
import re
import sys
import tempfile
import textwrap
from pathlib import Path
from queue import Empty

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from nbflight.job.client import Client
from nbflight.job.registry import list_jobs
from tests.support.waiting import wait_for

REPOSITORY = Path(__file__).resolve().parents[2]


def plain(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


class Cell:
    """One execution. ``outputs`` is what a front end would be showing, after updates and clears."""

    def __init__(self, notebook):
        self.notebook = notebook
        self.outputs = []
        self.messages = []
        self.prompts = []
        self.number = None
        self.reply = None
        self.idle = False

    @property
    def done(self):
        self.notebook.receive()
        return self.idle and self.reply is not None

    @property
    def text(self):
        """Streams and the plain text of displays so far. The error is not part of it."""
        self.notebook.receive()
        return plain(
            "".join(out.get("text") or out["data"].get("text/plain", "") + "\n" for out in self.outputs)
        )

    @property
    def error(self):
        """The error as it is shown, or "" if there is none."""
        shown = [message["content"] for message in self.messages if message["msg_type"] == "error"]
        return plain("\n".join(line for content in shown for line in content["traceback"]))

    @property
    def error_name(self):
        return self.reply.get("ename")

    def wait(self, timeout=120):
        return self._until(lambda: self.done, "the cell to end", timeout)

    def wait_for_text(self, text):
        self._until(lambda: text in self.text or self.done, repr(text))
        assert text in self.text, f"the cell ended without {text!r}:\n{self.text}\n{self.error}"
        return self

    def answer(self, line):
        """Reply to the next ``input()``, and return its prompt."""
        self._until(lambda: self.done or self.prompts, "a prompt")
        assert self.prompts, f"the cell ended without a prompt:\n{self.text}\n{self.error}"
        self.notebook.client.input(line)
        return self.prompts.pop(0)

    def _until(self, condition, what, timeout=120):
        try:
            wait_for(condition, what, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}; the cell shows:\n{self.text}\n{self.error}") from None
        return self

    def take(self, message):
        kind, content = message["msg_type"], message["content"]
        self.messages.append(message)
        if kind == "execute_input":
            self.number = content["execution_count"]
        elif kind == "execute_reply":
            self.reply = content
        elif kind == "status":
            self.idle = content["execution_state"] == "idle"
        elif kind == "input_request":
            self.prompts.append(content["prompt"])
        elif kind == "clear_output":
            self.outputs.clear()
        elif kind in ("stream", "display_data", "execute_result"):
            self.outputs.append(dict(content))


class _Manager(KernelManager):
    @property
    def kernel_spec(self):
        return KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])


class Notebook:
    """A kernel in ``folder`` with the extension loaded. Keyword arguments are environment variables."""

    def __init__(self, folder, load=True, **variables):
        self.folder = Path(folder)
        self.cells = {}
        self.updates = {}  # Those that each widget was sent, by its model's id.
        environment = os.environ | {"IPYTHONDIR": str(self.folder / ".ipython")} | variables
        environment.pop("PYTEST_CURRENT_TEST", None)  # With it, ipykernel captures no descriptors.
        pinned = os.environ.get("NBFLIGHT_TEST_KERNEL_PACKAGES")  # Other versions than the tests have.
        paths = [variables.get("PYTHONPATH"), pinned, os.environ.get("PYTHONPATH"), str(REPOSITORY)]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # Files, since a free port can be taken by another test before the kernel has bound it.
        self._sockets = tempfile.TemporaryDirectory(prefix="nbk")
        self.manager = _Manager(transport="ipc", ip=f"{self._sockets.name}/k")
        self.manager.start_kernel(cwd=self.folder, env=environment)
        self.pid = self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels(hb=False)
        self.client.wait_for_ready(timeout=120)
        if load:
            self.run("%load_ext nbflight")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        jobs = self.jobs()
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._sockets.cleanup()
        for job in jobs:
            Client(job).stop()

    def begin(self, code, stdin=True):
        """Start a cell without waiting for it. ``stdin=False`` is how nbconvert runs cells."""
        code = textwrap.dedent(code).strip("\n")
        cell = self.cells[self.client.execute(code, allow_stdin=stdin, stop_on_error=False)] = Cell(self)
        return cell

    def run(self, code, stdin=True):
        """Run a cell that must succeed."""
        cell = self.begin(code, stdin).wait()
        assert cell.reply["status"] == "ok", f"{cell.text}\n{cell.error}"
        return cell

    def fail(self, code, stdin=True):
        """Run a cell that must fail."""
        cell = self.begin(code, stdin).wait()
        assert cell.reply["status"] == "error", f"the cell succeeded:\n{cell.text}"
        return cell

    def value(self, expression):
        """The value of an expression in the notebook kernel. It must be a literal.

        It comes as the cell's result, since news of a job may be printed in any cell.
        """
        outputs = self.run(f"repr({expression})").outputs
        (result,) = [out["data"]["text/plain"] for out in outputs if "execution_count" in out]
        return ast.literal_eval(ast.literal_eval(result))

    def rank_values(self, expression):
        """The value of an expression on each rank."""
        self.run(f"%%ranks\npulled = {expression}")
        self.run("%flight pull pulled")
        return self.value("pulled")

    def start_ranks(self, count, backend, options=""):
        return self.run(f"%flight start -n {count} --backend {backend} {options}")

    def interrupt(self):
        self.manager.interrupt_kernel()

    def jobs(self):
        return [job for job in list_jobs() if job.origin_pid == self.pid and job.running]

    def monitor(self):
        """The client of this kernel's latest job, which may be yet to appear."""
        return Client(wait_for(self.jobs, "the kernel's job")[-1])

    def rank_pids(self):
        return [rank["pid"] for rank in self.monitor().status()["ranks"]]

    def receive(self):
        for channel in (self.client.iopub_channel, self.client.shell_channel, self.client.stdin_channel):
            while True:
                try:
                    self._route(channel.get_msg(timeout=0))
                except Empty:
                    break

    def _route(self, message):
        if message["msg_type"] == "comm_msg":
            content = message["content"]
            if update := content["data"].get("content", {}).get("update"):
                self.updates.setdefault(content["comm_id"], []).append(update)
        if message["msg_type"] == "update_display_data":
            for output in (output for cell in self.cells.values() for output in cell.outputs):
                if output.get("transient") == message["content"]["transient"]:
                    output["data"] = message["content"]["data"]
        if cell := self.cells.get(message["parent_header"].get("msg_id")):
            cell.take(message)
