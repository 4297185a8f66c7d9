import nbformat

from tests.gallery import notebook
from tests.gallery.programs import FOLDER, PROGRAMS, SCRIPT


def test_the_notebook_holds_the_cells_that_the_tests_run():
    saved = nbformat.read(notebook.PATH, as_version=4)
    assert saved == notebook.build(), "run `python -m tests.gallery.notebook`"


def test_no_program_is_left_out():
    assert {path.stem for path in FOLDER.glob("*.py")} == {*PROGRAMS, SCRIPT.name}
