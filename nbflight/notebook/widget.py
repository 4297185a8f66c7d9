"""The view as a widget.

A live view asks the Jupyter server for its data, which works while this kernel is stuck. Where the
server has no nbflight, it is pushed from a thread here.
"""

from __future__ import annotations

import html
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import anywidget
import traitlets
from IPython.display import DisplayHandle, display

from nbflight.diagnosis.findings import Diagnosis
from nbflight.diagnosis.report import describe
from nbflight.errors import FlightError
from nbflight.job import ended_jobs
from nbflight.job.client import Client
from nbflight.job.folder import JobFolder
from nbflight.job.messages import JobState
from nbflight.recording.model import Recording
from nbflight.view import BUNDLES
from nbflight.view.commands import COMMANDS, inspect
from nbflight.view.feed import Feed
from nbflight.view.messages import Cursor, KernelMessage, SavedView, Update, WidgetRequest

PUSH_INTERVAL_S = 0.5
VERDICT_INTERVAL_S = 1.0
SAVED_VIEW_TYPE = "application/vnd.nbflight.view+json"
_DISPLAY_PATIENCE_S = 3.0
_WHERE_IT_IS = (
    "This text is not live. `%flight`, the nbflight sidebar and `nbflight status` show the job now."
)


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

    def __init__(self, verdict: str, answer: Callable[[WidgetRequest], object], **state: object) -> None:
        super().__init__(**state)
        self._answer = answer
        self._verdict = verdict
        self._verdict_output = DisplayHandle()
        self.on_msg(self._receive)

    def __repr__(self) -> str:
        return "nbflight view"

    def _ipython_display_(self) -> None:
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display(data, metadata=metadata, raw=True)
        self._verdict_output.display(self._verdict_bundle(), raw=True)

    def _verdict_bundle(self) -> dict[str, object]:
        markup = f'<pre class="nbflight-verdict">{html.escape(self._verdict)}</pre>'
        return {"text/plain": self._verdict, "text/html": markup}

    def _receive(self, _widget: object, message: WidgetRequest, _buffers: object) -> None:
        reply = KernelMessage(request=message["request"])
        try:
            reply["result"] = self._answer(message)
        except FlightError as error:
            reply["error"] = str(error)
        self.send(reply)


class ReplayWidget(_View):
    first = traitlets.Dict().tag(sync=True)  # State and not a message, so that it shows while a cell runs.

    def __init__(self, recording: Recording) -> None:
        feed = Feed.of(recording)
        verdict = describe(feed.snapshot()[1])
        super().__init__(verdict, lambda request: feed.answer(request["query"]), first=feed.update())


class LiveWidget(_View):
    job = traitlets.Unicode().tag(sync=True)

    def __init__(self, folder: JobFolder) -> None:
        self._closed = threading.Event()
        self._client = Client(folder)
        self._pusher = _Pusher(self._client, self.send)
        self._faults: object = None
        self._last_fault = ""
        super().__init__(_WHERE_IT_IS, self._run, job=folder.id)
        threading.Thread(target=self._watch, name="nbflight-widget", daemon=True).start()

    def _ipython_display_(self) -> None:
        folder = self._client.folder
        with suppress(FlightError):
            if not folder.monitor_is_suspended:
                self._verdict = _saved_text(Client(folder, _DISPLAY_PATIENCE_S).status())
        super()._ipython_display_()

    def _verdict_bundle(self) -> dict[str, object]:
        return super()._verdict_bundle() | {SAVED_VIEW_TYPE: SavedView(job=self.job, text=self._verdict)}

    def close(self) -> None:
        self._closed.set()
        super().close()

    def _run(self, request: WidgetRequest) -> object:
        if request["name"] == "hello":
            return self._pusher.subscribe(request["needs_pushes"])
        if request["name"] == "inspect":
            return inspect(self._client, request["inspect"])
        return COMMANDS[request["name"]](self._client)

    def _watch(self) -> None:
        while not self._closed.wait(PUSH_INTERVAL_S if self._pusher.needed else VERDICT_INTERVAL_S):
            try:
                self._update_saved_verdict()
                self._pusher.push()
            except FlightError:
                # Otherwise it is the monitor that is in trouble, and the view says that its data is stale.
                if not self._client.folder.running:
                    self._show_end()
                    return

    def _show_end(self) -> None:
        folder = self._client.folder
        final = ended_jobs.wait_for(folder) if self._pusher.is_wanted else None
        if final:
            self.send(KernelMessage(update=Feed.of_ended(final).update()))
        self.send(KernelMessage(ended=True))
        self._verdict = (
            final["verdict"] if final else f"Job {folder.id} has ended.\n{self._last_fault}".strip()
        )
        self._verdict_output.update(self._verdict_bundle(), raw=True)

    def _update_saved_verdict(self) -> None:
        status = self._client.status()
        diagnosis = status["diagnosis"]
        # A suspicion's wording counts the seconds, and each update would mark the notebook as unsaved.
        keys = [
            [it["kind"], it["proven"], it["culprits"], it["op"], it["seq"]] for it in diagnosis["findings"]
        ]
        faults = diagnosis["status"], keys, diagnosis["notices"]
        if faults != self._faults:
            self._faults = faults
            self._verdict = _saved_text(status)
            self._last_fault = _dated_verdict(status) if diagnosis["status"] == "fault" else ""
            self._verdict_output.update(self._verdict_bundle(), raw=True)


def _saved_text(state: JobState) -> str:
    """It is saved with the notebook and read much later, so it says only what was so at a certain time."""
    return f"{_dated_verdict(state)}\n{_WHERE_IT_IS}"


def _dated_verdict(state: JobState) -> str:
    diagnosis = Diagnosis.from_dict(state["diagnosis"])
    moment = time.strftime("%Y-%m-%d %H:%M:%S")
    return f"Job {state['job']['id']}, as it stood at {moment}:\n{describe(diagnosis, has_ended=True)}"


class _Pusher:
    """Sends updates as messages, until a view says that it can reach the server itself."""

    def __init__(self, client: Client, send: Callable[[KernelMessage], None]) -> None:
        self._client = client
        self._send = send
        self.is_wanted: bool | None = None  # None until a view has been heard from.
        self._cursor: Cursor | None = None
        self._start_over = False
        self._serial = 0

    @property
    def needed(self) -> bool:
        return self.is_wanted is not False

    def subscribe(self, needs_pushes: bool) -> bool:
        """Notes whether a view needs updates from here. Returns False if the job has ended."""
        self.is_wanted = self.is_wanted or needs_pushes
        self._start_over |= needs_pushes
        if needs_pushes:
            ended_jobs.subscribe()
        return self._client.folder.running

    def push(self) -> None:
        if not self.needed:
            return
        self._serial += 1
        # A view that appears while a cell runs has missed the first update and cannot ask for it, so
        # everything is sent again, at intervals that double.
        if self._start_over or (self.is_wanted is None and self._serial.bit_count() == 1):
            self._cursor = None
            self._start_over = False
        update = cast(Update, self._client.view({"cursor": self._cursor}))
        self._cursor = update["cursor"]
        self._send({"update": update, "serial": self._serial})
