"""The tour, the command that opens it, and both as they are installed."""

import json
import os
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from nbflight.cli.demo import COPY
from tests.support.jupyter import listening_server
from tests.support.kernel import REPOSITORY, plain
from tests.support.waiting import wait_for

TOUR = REPOSITORY / "notebooks" / "tour.ipynb"


def shown(cell):
    parts = [out.get("text") or out.get("traceback") or out["data"]["text/plain"] for out in cell["outputs"]]
    return plain("\n".join("".join(part) for part in parts))


def run_tour(python, tour, folder):
    pytest.importorskip("nbconvert")
    (folder / "ran.ipynb").write_bytes(tour.read_bytes())
    command = [python, "-m", "nbconvert", "--execute", "--inplace", "ran.ipynb"]
    subprocess.run(command, cwd=folder, check=True, timeout=230)
    cells = [cell for cell in json.loads((folder / "ran.ipynb").read_text())["cells"] if "outputs" in cell]

    def output_of(code):
        return next(shown(cell) for cell in cells if code in "".join(cell["source"]))

    assert "Rank 2 never called all_reduce" in output_of("has_validation_data")
    assert "Rank 2 never called all_reduce" in output_of("%flight replay")
    before, after = (re.findall(r"loss ([\d.]+)", output_of(code)) for code in ("range(3)", "range(3, 6)"))
    losses = [float(loss) for loss in before + after]
    assert losses == sorted(losses, reverse=True)
    assert re.search(r"Cause: cell \d+, line 4 +if has_validation_data:", output_of("has_validation_data"))
    assert "Stopped ranks 0-3" in output_of("%flight stop")


def served_tour(python, folder):
    """Run ``nbflight demo``, and ask its JupyterLab for the tour."""
    pytest.importorskip("jupyterlab")
    runtime = folder / "runtime"
    environment = os.environ | {"JUPYTER_RUNTIME_DIR": str(runtime), "JUPYTER_CONFIG_DIR": str(runtime)}
    command = [python, "-m", "nbflight", "demo", "--no-browser", "--ip", "127.0.0.1", "--port=0"]
    with subprocess.Popen(command, cwd=folder, env=environment) as lab:
        try:
            server = wait_for(lambda: listening_server(runtime) or lab.poll(), "JupyterLab to start")
            address = f"{server['url']}api/contents/{COPY}?token={server['token']}"
            with build_opener(ProxyHandler({})).open(address, timeout=60) as response:
                return json.load(response)["content"]
        finally:
            lab.terminate()


def test_the_tour_runs_to_its_end_unattended(tmp_path):
    run_tour(sys.executable, TOUR, tmp_path)


@pytest.mark.full
def test_demo_opens_the_users_own_copy_if_there_is_one(tmp_path):
    edited = TOUR.read_text().replace("A tour of nbflight", "My notes")
    (tmp_path / COPY).write_text(edited)
    assert served_tour(sys.executable, tmp_path)["cells"][0]["source"].startswith("# My notes")


def wheel(folder):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, REPOSITORY], check=True
    )
    return next(folder.glob("*.whl"))


@pytest.mark.full
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", [wheel, lambda _: f"git+{REPOSITORY.as_uri()}"], ids=["wheel", "git"])
@pytest.mark.parametrize("compiler", ["c++", "no-such-compiler"])
def test_installed_outside_the_checkout_it_runs_the_tour(tmp_path, monkeypatch, source, compiler):
    """The new environment borrows this one's other packages, so that torch is not downloaded again."""
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    home, work = tmp_path / "environment", tmp_path / "work"
    venv.create(home, symlinks=True)
    work.mkdir()
    python = home / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source(tmp_path)]
    subprocess.run(install, check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    where = subprocess.check_output(
        [python, "-c", "import nbflight; print(nbflight.__file__)"], cwd=work, text=True
    )
    assert Path(where.strip()).is_relative_to(home)
    assert (home / "share" / "jupyter" / "labextensions" / "nbflight" / "package.json").exists()
    assert served_tour(python, work)["cells"][0]["source"].startswith("# A tour of nbflight")
    monkeypatch.setenv("PATH", f"{python.parent}{os.pathsep}{os.environ['PATH']}")
    has_built = subprocess.run([python, "-m", "nbflight", "build"], cwd=work, check=False).returncode == 0
    assert has_built == (compiler == "c++")
    tour = json.loads((work / COPY).read_text())
    last = next(at for at, cell in enumerate(tour["cells"]) if "%flight stop" in "".join(cell["source"]))
    tour["cells"].insert(last, tour["cells"][last] | {"source": "%flight status", "id": "status"})
    (work / COPY).write_text(json.dumps(tour))
    run_tour(python, work / COPY, work)
    assert f"Tap: {'compiled' if has_built else 'Python, because'}" in (work / "ran.ipynb").read_text()
