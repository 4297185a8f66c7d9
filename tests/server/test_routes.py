import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nbflight import load
from nbflight.formats import nbflight_file
from nbflight.job import kinds
from nbflight.job.client import Client
from nbflight.job.registry import create_job
from nbflight.job.settings import Settings
from nbflight.server.routes import ROUTES
from tests.support.jupyter import jupyter_server, suspended_monitor
from tests.support.synthetic import synthetic_recording

REQUESTS = [
    ("jobs", None),
    ("jobs/{}", None),
    ("file", {"path": "hang.nbflight"}),
    ("locate", {}),
    ("scan/1", {}),
]
REQUESTS += [(f"jobs/{{}}/{name}", {}) for name in ("view", "dump", "abort", "dismiss", "inspect")]


AUTHORIZER = """
from jupyter_server.auth import Authorizer

class MayOnlyRead(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        if "No-Kernels" in handler.request.headers:
            return resource != "kernels"
        return action == "read" or "Onlooker" not in handler.request.headers
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("outside") / "root"
    root.mkdir()
    for name in ("hang.nbflight", "größe #1 & 100%.nbflight", ".hidden.nbflight", "../secret.nbflight"):
        nbflight_file.write(synthetic_recording(4, 20, "missing"), root / name)
    (root / "link.nbflight").symlink_to(root.parent / "secret.nbflight")
    (root / "up").symlink_to(root.parent)
    (root / "notes.nbflight").write_text("not a recording")
    os.mkfifo(root / "pipe.nbflight")
    (root.parent / "onlookers.py").write_text(AUTHORIZER)
    options = ["--ServerApp.base_url=/user/ada/", "--ServerApp.authorizer_class=onlookers.MayOnlyRead"]
    path = os.pathsep.join(filter(None, [str(root.parent), os.environ.get("PYTHONPATH")]))
    with jupyter_server(root, *options, environment={"PYTHONPATH": path}) as server:
        yield server


@pytest.fixture
def job(tmp_path):
    folder = create_job("train.py", kinds.LAUNCHED, Settings(dump_prefix=f"{tmp_path}/"), world_size=2)
    yield folder
    Client(folder).stop()


@pytest.mark.parametrize(
    "headers", [{}, {"Authorization": "token wrong"}, {"Cookie": "_xsrf=a", "X-XSRFToken": "a"}]
)
def test_every_route_refuses_a_request_without_credentials(server, job, tmp_path, headers):
    requests = [(route.format(job.id), body) for route, body in REQUESTS]
    assert all(any(re.fullmatch(pattern, route) for route, _ in requests) for pattern, _ in ROUTES)
    for route, body in requests:
        assert server.request(f"nbflight/{route}", body, headers=headers)[0] == 403, route
    assert Client(job).status()["abort"] is None
    assert not list(tmp_path.iterdir())


def test_one_who_may_only_read_can_look_but_not_dump_or_abort(server, job):
    headers = {"Authorization": f"token {server.token}", "Onlooker": "yes"}
    routes = [f"nbflight/jobs/{job.id}/{name}" for name in ("view", "dump", "abort")]
    assert [server.request(route, {}, headers=headers)[0] for route in routes] == [200, 403, 403]


def test_inspect_needs_the_right_to_run_code_in_a_kernel(server, job):
    route, query = f"nbflight/jobs/{job.id}/inspect", {"expression": "1", "frame": 0}
    headers = {"Authorization": f"token {server.token}", "No-Kernels": "yes"}
    assert server.request(route, query, headers=headers)[0] == 403
    assert server.request(route, query)[1]["unanswered"] == [{"ranks": [0, 1], "text": "it is not recorded"}]
    assert server.request(route, {"expression": 1})[0] == 400


def test_a_job_is_listed_viewed_and_dumped_until_it_ends(server, job, tmp_path):
    assert server.request(f"nbflight/jobs/{job.id}/view", {})[1]["live"]
    assert "train.py" in [listed["job"]["name"] for listed in server.request("nbflight/jobs")[1]["jobs"]]
    path = server.request(f"nbflight/jobs/{job.id}/dump", {"path": str(server.root / "chosen")})[1]["path"]
    assert Path(path).parent == tmp_path
    assert load(path).job.id == job.id
    Client(job).stop()
    final = server.request(f"nbflight/jobs/{job.id}/view", {})[1]
    assert (final["live"], final["sections"]["overview"]["outcome"]["recording"]) == (False, path)
    assert final["sections"]["overview"] in server.request("nbflight/jobs")[1]["jobs"]
    assert server.request(f"nbflight/jobs/{job.id}/dump", {})[0] == 410
    assert server.request("nbflight/jobs/0000/view", {})[0] == 410


def test_a_suspended_monitor_holds_up_nothing_else(server, job):
    with ThreadPoolExecutor(20) as pool:
        with suspended_monitor(job):
            views = [pool.submit(server.request, f"nbflight/jobs/{job.id}/view", {}) for _ in range(20)]
            listed = {
                each["job"]["id"]: each["headline"]["level"]
                for each in server.request("nbflight/jobs")[1]["jobs"]
            }
            assert listed[job.id] == "unknown"
            assert not any(view.done() for view in views)
        assert {view.result()[0] for view in views} == {200}


@pytest.mark.parametrize("name", ["hang.nbflight", "größe #1 & 100%.nbflight"])
def test_a_file_is_diagnosed_at_any_moment(server, name):
    assert server.request("nbflight/file", {"path": name})[1]["sections"]["diagnosis"]["status"] == "fault"
    assert server.request("nbflight/file", {"path": name, "at": 1000})[1]["diagnosis"]["status"] == "healthy"


@pytest.mark.parametrize("name", ["link.nbflight", "up/secret.nbflight"])
def test_links_are_followed_as_in_jupyters_own_file_browser(server, name):
    assert server.request(f"api/contents/{name}")[0] == 200
    assert server.request("nbflight/file", {"path": name})[0] == 200


def test_no_path_leads_out_of_the_root(server):
    names = [
        "../secret.nbflight",
        str(server.root.parent / "secret.nbflight"),
    ]
    for name in [
        *names,
        ".hidden.nbflight",
        "absent.nbflight",
        "pipe.nbflight",
        "",
        "a\0b",
        "x" * 5000,
        None,
    ]:
        status, reply = server.request("nbflight/file", {"path": name})
        assert (status, "inside the server's root" in reply["message"]) == (404, True), name


def test_bad_input_gets_one_line(server):
    status, reply = server.request("nbflight/file", {"path": "notes.nbflight"})
    assert (status, "notes.nbflight" in reply["message"]) == (400, True)
    assert server.request("nbflight/file", [1])[0] == 400
