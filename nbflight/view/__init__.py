"""The Python half of the browser view: what it is sent, and its built bundles."""

from pathlib import Path

BUNDLES = Path(__file__).parent / "static"
