"""Which part of nbflight may import what."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "nbflight"
ONLY_IN = {
    "rank": {"torch", "cupy", "cupyx"},
    "notebook": {"IPython", "ipykernel", "ipywidgets", "anywidget"},
}
MAY_USE = {
    "recording": {"recording", "errors"},
    "diagnosis": {"diagnosis", "recording", "errors"},
    "formats": {"formats", "view", "diagnosis", "recording", "errors", "__version__"},
    "masking": {"masking", "recording"},
    "rank": {"rank", "masking", "monitor", "diagnosis", "recording", "errors", "settings"},
}


def imports():
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield path.relative_to(PACKAGE), (stem + alias.name).split(".")


@pytest.mark.parametrize("part", ONLY_IN)
def test_heavy_libraries_stay_in_their_part(part):
    assert {path.parts[0] for path, name in imports() if name[0] in ONLY_IN[part]} == {part}


@pytest.mark.parametrize("part", MAY_USE)
def test_lower_parts_know_nothing_of_higher_ones(part):
    used = {name[1] for path, name in imports() if path.parts[0] == part and name[0] == "nbflight"}
    assert used <= MAY_USE[part]


def test_pytorchs_private_names_stand_together():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__")

    def reaches_into_torch(node):
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        return is_private(node.attr) and isinstance(root, ast.Name) and root.id in ("torch", "dist", "c10d")

    users = {path.parent for path, name in imports() if name[0] == "torch" and any(map(is_private, name))}
    for path in PACKAGE.rglob("*.py"):
        nodes = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Attribute)]
        users |= {path.relative_to(PACKAGE).parent for node in nodes if reaches_into_torch(node)}
    assert users == {Path("rank/pytorch/private")}
