"""The Jupyter server extension, through which a browser reaches a job while its kernel is stuck."""

from __future__ import annotations

from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join

from nbflight.job import ended_jobs
from nbflight.server.routes import ROUTES


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: ServerApp) -> None:
    ended_jobs.subscribe()
    routes = [(url_path_join(server.base_url, "nbflight", route), handler) for route, handler in ROUTES]
    server.web_app.add_handlers(".*$", routes)  # type: ignore[no-untyped-call]
