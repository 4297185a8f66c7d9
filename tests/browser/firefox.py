"""A stock Firefox, driven by WebDriver BiDi. Playwright needs a build of its own."""

import json
import shutil
import subprocess
import tempfile
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

import pytest
import websocket

from tests.support.waiting import wait_for


class Tab:
    def __init__(self, connection):
        self._connection = connection
        self._numbers = count()
        self._ask("session.new", capabilities={})
        self._context = self._ask("browsingContext.create", type="tab")["context"]
        self._ask(
            "browsingContext.setViewport", context=self._context, viewport={"width": 1280, "height": 2000}
        )

    def _ask(self, method, **parameters):
        self._connection.send(json.dumps({"id": next(self._numbers), "method": method, "params": parameters}))
        reply = json.loads(self._connection.recv())
        assert reply["type"] == "success", reply
        return reply["result"]

    def open(self, url):
        self._ask("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, expression):
        answer = self._ask(
            "script.evaluate", expression=expression, target={"context": self._context}, awaitPromise=False
        )
        assert answer["type"] == "success", answer
        return answer["result"].get("value")

    def wait_until(self, expression):
        wait_for(lambda: self.evaluate(f"Boolean({expression})"), expression, 120)

    def wait_for_text(self, selector, text):
        self.wait_until(
            f"[...document.querySelectorAll({selector!r})].some(it => it.innerText.includes({text!r}))"
        )

    def click(self, selector, text):
        element = f"[...document.querySelectorAll({selector!r})].find(it => it.innerText == {text!r})"
        self.wait_until(element)
        self.evaluate(f"{element}.click()")


@contextmanager
def firefox():
    if not (executable := shutil.which("firefox") or shutil.which("firefox-esr")):
        pytest.skip("needs Firefox")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [executable, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
        with subprocess.Popen(command) as process:
            try:
                described = Path(profile, "WebDriverBiDiServer.json")
                port = json.loads(wait_for(lambda: described.exists() and described.read_text()))["ws_port"]
                address = f"ws://127.0.0.1:{port}/session"
                with closing(websocket.create_connection(address, 120, suppress_origin=True)) as connection:
                    yield Tab(connection)
            finally:
                process.terminate()
