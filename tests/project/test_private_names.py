"""import-linter sees modules but not attributes, so it cannot check this rule."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "nbflight"


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def uses_private_name(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        names = [(stem + alias.name).split(".") for alias in node.names]
        return any(name[0] == "torch" and any(map(is_private, name)) for name in names)
    root = node
    while isinstance(root, ast.Attribute):
        root = root.value
    is_in_torch = isinstance(root, ast.Name) and root.id in ("torch", "dist", "c10d")
    return is_in_torch and isinstance(node, ast.Attribute) and is_private(node.attr)


def test_pytorchs_private_names_stand_together():
    users = {
        path.relative_to(PACKAGE).parent
        for path in PACKAGE.rglob("*.py")
        if any(map(uses_private_name, ast.walk(ast.parse(path.read_bytes()))))
    }
    assert users == {Path("rank/pytorch/private")}
