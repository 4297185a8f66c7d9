"""The view as a widget.

A live view asks the Jupyter server for its data, which works while this kernel is stuck. Where the
server has no nbflight, it is pushed from a thread here.
"""

from __future__ import annotations

import html
import threading
import time
from typing import Any

import anywidget
import traitlets
from IPython.display import DisplayHandle, display

from nbflight.diagnosis.report import describe
from nbflight.errors import FlightError
from nbflight.monitor.client import Client
from nbflight.monitor.jobs import JobFolder
from nbflight.recording.model import Recording
from nbflight.view import BUNDLES
from nbflight.view.commands import COMMANDS
from nbflight.view.feed import Feed

PUSH_INTERVAL_S = 0.5
VERDICT_INTERVAL_S = 1.0


def live_widget(folder: JobFolder) -> LiveWidget:
    return LiveWidget(folder)


def replay_widget(recording: Recording) -> ReplayWidget:
    return ReplayWidget(recording)


class _View(anywidget.AnyWidget):
    """Shows the view and, under it, the verdict as text.

    The text is an output of its own, because front ends show an error and not a widget's
    ``text/plain`` once its kernel has gone. The view hides the text for as long as it is there.
    """

    _esm = (BUNDLES / "widget.js").read_text(encoding="utf-8")

    def __init__(self, verdict: str, **state: Any) -> None:
        super().__init__(**state)
        self._verdict = verdict
        self._verdict_output = DisplayHandle()
        self.on_msg(self._receive)

    def __repr__(self) -> str:
        return "nbflight view"

    def _ipython_display_(self) -> None:
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display(data, metadata=metadata, raw=True)
        self._verdict_output.display(self._verdict_bundle(), raw=True)

    def _verdict_bundle(self) -> dict[str, str]:
        markup = f'<pre class="nbflight-verdict">{html.escape(self._verdict)}</pre>'
        return {"text/plain": self._verdict, "text/html": markup}

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        try:
            self.send(
                {"request": message["request"], "result": self._serve(message["name"], message["body"])}
            )
        except FlightError as error:
            self.send({"request": message["request"], "error": str(error)})

    def _serve(self, name: str, body: dict[str, Any]) -> Any:
        raise NotImplementedError


class ReplayWidget(_View):
    first = traitlets.Dict().tag(sync=True)  # State and not a message, so that it shows while a cell runs.

    def __init__(self, recording: Recording) -> None:
        snapshot = recording, recording.diagnose()
        self._feed = Feed(lambda: snapshot, live=False)
        super().__init__(describe(snapshot[1]), first=self._feed.answer({}))

    def _serve(self, name: str, body: dict[str, Any]) -> Any:
        return self._feed.answer(body)


class LiveWidget(_View):
    job = traitlets.Unicode().tag(sync=True)

    def __init__(self, folder: JobFolder) -> None:
        self._closed = threading.Event()
        super().__init__("Nothing has been recorded yet.", job=folder.id)
        self._folder = folder
        self._client = Client(folder)
        self._faults: object = None
        self._wanted: bool | None = None  # Whether a view needs pushes; None until one has said.
        self._start_over = False
        threading.Thread(target=self._watch, name="nbflight-widget", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        super().close()

    def _serve(self, name: str, body: dict[str, Any]) -> Any:
        if name != "hello":
            return COMMANDS[name](self._client, body)
        self._wanted = self._wanted or body["push"]
        self._start_over = body["push"]
        return None

    def _watch(self) -> None:
        pushes = self._pushes()
        while not self._closed.wait(VERDICT_INTERVAL_S if self._wanted is False else PUSH_INTERVAL_S):
            if not self._folder.path.exists():
                self.send({"ended": True})
                return
            try:
                self._keep_verdict()
                if self._wanted is not False:
                    pushes()
            except FlightError:
                continue  # The view says that its data is stale, and the client restarts a dead monitor.

    def _pushes(self) -> Any:
        cursor, began, repeat_after = None, time.monotonic(), 1.0

        def push() -> None:
            nonlocal cursor, repeat_after
            # A view that appears while a cell runs has missed the first push and cannot ask for it.
            unheard = self._wanted is None and time.monotonic() - began > repeat_after
            if unheard or self._start_over:
                cursor, self._start_over = None, False
                repeat_after = (time.monotonic() - began) * 1.5
            update = self._client.view({"cursor": cursor})
            cursor = update["cursor"]
            self.send({"update": update})

        return push

    def _keep_verdict(self) -> None:
        status = self._client.status()
        diagnosis = status["diagnosis"]
        # A suspicion's wording counts the seconds, and each update would mark the notebook as unsaved.
        names = ("kind", "proven", "culprits", "op", "seq")
        faults = diagnosis["status"], [[finding[name] for name in names] for finding in diagnosis["findings"]]
        if faults != self._faults:
            self._faults, self._verdict = faults, status["verdict"]
            self._verdict_output.update(self._verdict_bundle(), raw=True)
