"""The routes under ``nbflight/``. docs/view.md lists them."""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from http import HTTPStatus
from typing import TypeVar, cast

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from nbflight.errors import FlightError
from nbflight.job.client import Client
from nbflight.server import files, jobs, scans
from nbflight.view.commands import COMMANDS, inspect
from nbflight.view.messages import DumpResult, ErrorReply, JobList

_Method = TypeVar("_Method", bound=Callable[..., Awaitable[None]])


def _guarded(action: str, resource: str = "nbflight") -> Callable[[_Method], _Method]:
    """Requires the server's credentials, and then its authorizer's consent."""

    def guard(method: _Method) -> _Method:
        authorize = cast("Callable[[str, str], Callable[[_Method], _Method]]", authorized)
        return cast(_Method, web.authenticated(authorize(action, resource)(method)))

    return guard


class _Route(APIHandler):
    # An open tab polls for ever, which must not keep an idle server from being culled.
    _track_activity = False

    async def answer(self, work: Callable[[], object]) -> None:
        try:
            await self.finish(await _in_thread(lambda: json.dumps(work())))
        except jobs.EndedError as error:
            await self._refuse(HTTPStatus.GONE, error)
        except files.NoSuchFileError as error:
            await self._refuse(HTTPStatus.NOT_FOUND, error)
        except FlightError as error:
            await self._refuse(HTTPStatus.BAD_REQUEST, error)

    def json_object(self) -> dict[str, object]:
        body = self.get_json_body() or {}
        if not isinstance(body, dict):
            raise web.HTTPError(HTTPStatus.BAD_REQUEST, "The body must be a JSON object.")
        return body

    async def _refuse(self, status: HTTPStatus, error: FlightError) -> None:
        self.set_status(status)
        await self.finish(json.dumps(ErrorReply(message=str(error))))


class _Jobs(_Route):
    @_guarded("read")
    async def get(self) -> None:
        await self.answer(lambda: JobList(jobs=jobs.overviews(), unrecorded=scans.unrecorded()))


class _Job(_Route):
    @_guarded("read")
    async def get(self, job_id: str) -> None:
        await self.answer(lambda: {"id": jobs.known_job(job_id)})


class _View(_Route):
    @_guarded("read")
    async def post(self, job_id: str) -> None:
        query = self.json_object()
        await self.answer(lambda: jobs.view(job_id, query))


class _Command(_Route):
    @_guarded("execute")
    async def post(self, job_id: str, name: str) -> None:
        await self.answer(lambda: jobs.ask(job_id, lambda job: COMMANDS[name](Client(job))))


class _Inspect(_Route):
    @_guarded("execute")
    @_guarded("execute", "kernels")  # Evaluating an expression is running code.
    async def post(self, job_id: str) -> None:
        query = self.json_object()
        await self.answer(lambda: jobs.ask(job_id, lambda job: inspect(Client(job), query)))


class _Scan(_Route):
    @_guarded("execute")
    @_guarded("write", "contents")
    async def post(self, pid: str) -> None:
        await self.answer(lambda: scans.scan_to_file(self.settings["serverapp"].root_dir, int(pid)))


class _File(_Route):
    @_guarded("read", "contents")
    async def post(self) -> None:
        query = self.json_object()
        root = self.settings["serverapp"].root_dir
        allow_hidden = self.contents_manager.allow_hidden
        await self.answer(lambda: files.answer(files.locate(root, query.get("path"), allow_hidden), query))


class _Locate(_Route):
    @_guarded("read", "contents")
    async def post(self) -> None:
        path = self.json_object().get("path")
        await self.answer(lambda: DumpResult(path=files.from_root(self.settings["serverapp"].root_dir, path)))


async def _in_thread(work: Callable[[], str]) -> str:
    """A monitor can keep a call waiting for minutes. In a pool, such calls would hold up the other
    jobs' buttons, and the server's exit."""
    future: Future[str] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="nbflight-request", daemon=True).start()
    return await asyncio.wrap_future(future)


ROUTES = [
    ("jobs", _Jobs),
    (r"jobs/(\w+)", _Job),
    (r"jobs/(\w+)/view", _View),
    (rf"jobs/(\w+)/({'|'.join(COMMANDS)})", _Command),
    (r"jobs/(\w+)/inspect", _Inspect),
    (r"scan/(\d{1,9})", _Scan),
    ("file", _File),
    ("locate", _Locate),
]
