"""A real Jupyter server, with JupyterLab and Notebook 7, that touches none of the user's settings."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from nbflight.job.client import Client
from tests.support.waiting import wait_for

PREBUILT = Path(__file__).parents[2] / "labextension" / "prebuilt"
# Without these, JupyterLab would ask the internet for news, updates and extensions.
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "extensionmanager-extension/plugin": {"enabled": False},
}


@dataclass
class Server:
    url: str  # Ends in a slash.
    token: str
    root: Path

    def page_url(self, path):
        return f"{self.url}{path}?token={self.token}"

    def request(self, route, body=None, method=None, headers=None):
        """The status, and the reply as JSON where it is that."""
        headers = {"Authorization": f"token {self.token}"} if headers is None else headers
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, headers, method=method)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=90)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read()
            is_json = text and response.headers.get_content_type() == "application/json"
            return response.status, json.loads(text) if is_json else text


@contextmanager
def jupyter_server(root, *options, environment=None, python=sys.executable):
    """Serves ``root`` on a free port, with the checkout's Lab extension: an installed one may be older."""
    with tempfile.TemporaryDirectory() as name, (Path(name) / "log").open("w") as log:
        home, token = Path(name), secrets.token_hex(16)
        command = [
            str(python),
            "-m",
            "jupyterlab",
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port=0",
        ]
        command += [f"--ServerApp.root_dir={root}", "--expose-app-in-browser", *OFFLINE, *options]
        variables = os.environ | private_folders(home) | {"JUPYTER_TOKEN": token} | (environment or {})
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, cwd=root)
        try:
            yield Server(wait_for(lambda: _address(home, process), "the server"), token, Path(root))
        finally:
            process.terminate()
            process.wait()


@contextmanager
def suspended_monitor(job):
    Client(job).status()
    (monitor,) = [
        each for each in psutil.process_iter(["cmdline"]) if str(job.path) in (each.info["cmdline"] or [])
    ]
    monitor.suspend()
    try:
        yield
    finally:
        monitor.resume()


def private_folders(home):
    extensions = home / "extensions" / "labextensions"
    extensions.mkdir(parents=True)
    (extensions / "nbflight").symlink_to(PREBUILT)
    for plugin, values in _SETTINGS.items():
        file = home / "config/lab/user-settings/@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    folders = {"JUPYTER_PATH": "extensions", "JUPYTER_CONFIG_DIR": "config", "JUPYTER_DATA_DIR": "data"}
    folders |= {"JUPYTER_RUNTIME_DIR": "runtime", "IPYTHONDIR": "ipython"}
    return {variable: str(home / folder) for variable, folder in folders.items()}


def listening_server(runtime):
    """What a server says of itself, once it listens, which is after it has said that."""
    for file in runtime.glob("jpserver-*.json"):
        with suppress(ValueError, OSError):
            described = json.loads(file.read_text())
            socket.create_connection(("127.0.0.1", described["port"])).close()
            return described
    return None


def _address(home, process):
    assert process.poll() is None, (home / "log").read_text()
    return (listening_server(home / "runtime") or {}).get("url")
