import shutil

import nbformat
import pytest

import nbflight
from tests.formats.logs.writing import dump_signal, timeout
from tests.gallery.programs import PROGRAMS, differences, status_of
from tests.gallery.samples import FOLDER, NAMES
from tests.support.kernel import Notebook

UPLOAD = """
import datetime
files = [("../my hang (1).nbflight", {content})]
upload.value = [
    dict(name=name, type="", size=len(data), content=memoryview(data), last_modified=datetime.datetime.now())
    for name, data in files
]
"""


@pytest.mark.parametrize("name", NAMES)
def test_each_dump_is_from_nccl_and_shows_its_lesson(name):
    recording = nbflight.load(FOLDER / f"{name}.nbflight")
    assert "nccl" in {group.backend for group in recording.groups}
    assert not differences(PROGRAMS[name], status_of(recording))
    stacks = [*recording.stacks, *(each.stack for each in (*recording.ranks, *recording.changes))]
    assert not [frame.file for stack in stacks for frame in stack if frame.file.startswith("/")]
    assert {rank.host for rank in recording.ranks} == {"gpu-host"}


def test_the_notebook_runs_without_torch_and_takes_an_upload(tmp_path):
    shutil.copytree(FOLDER, tmp_path / "dumps")
    cells = nbformat.read(FOLDER.parent / "replay.ipynb", as_version=4).cells
    with Notebook(tmp_path, load=False) as notebook:
        notebook.run("import sys; sys.modules['torch'] = None")
        ran = [notebook.run(cell.source) for cell in cells if cell.cell_type == "code"]
        shown = [output.get("data", {}) for cell in ran for output in cell.outputs]
        figures = [data[kind] for data in shown for kind in data if "plotly" in kind]
        assert [bool(figure["data"]) for figure in figures] == [True] * 5
        assert "loader.get()" in ran[1].text
        uploaded = notebook.run(UPLOAD.format(content="Path('dumps/stuck_loader.nbflight').read_bytes()"))
        assert "loader.get()" in uploaded.text
        refused = notebook.run(UPLOAD.format(content="b'not a dump'"))
        assert "my hang (1).nbflight" in refused.text + refused.error
        log = "\n".join([*timeout(0, 6), *dump_signal(1, 5, 5)])
        assert "Rank 1 never called" in notebook.run(f"pasted.value = {log!r}; explain.click()").text
