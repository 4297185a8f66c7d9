"""Makes notebooks/gallery.ipynb from gallery/: ``python -m tests.gallery.notebook``."""

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from tests.gallery.programs import SCRIPT, SECTIONS
from tests.gallery.stage import START
from tests.support.kernel import REPOSITORY

PATH = REPOSITORY / "notebooks" / "gallery.ipynb"
INTRODUCTION = """\
# A gallery of faults

Each cell is a tiny real program with one mistake, or with none. Run the first cell, then any other, one at a
time: most of them hang. Read the verdict, look at the timeline, and press **Abort** before you go on. A
mismatch aborts its cell by itself. `%flight` shows the widget again wherever you are.

A proven fault is reported at once, and a suspicion after five seconds."""


def build():
    cells = [new_markdown_cell(INTRODUCTION), new_code_cell(f"%load_ext nbflight\n{START}")]
    for heading, programs in SECTIONS.items():
        cells.append(new_markdown_cell(f"## {heading}"))
        for program in programs:
            title, _, lesson = program.lesson.partition(".\n")
            cells.append(new_markdown_cell(f"### {title}\n{lesson.replace('Fix:', '**Fix:**')}"))
            cells += [] if program is SCRIPT else map(new_code_cell, program.cells)
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel})


if __name__ == "__main__":
    nbformat.write(build(), PATH)
