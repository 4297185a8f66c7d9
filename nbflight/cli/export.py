"""``nbflight export``."""

from __future__ import annotations

import argparse
import sys
from importlib import import_module
from pathlib import Path

from nbflight.cli.analyze import PATH_HELP
from nbflight.errors import FlightError

_WRITERS = {
    "html": "view.html",
    "perfetto": "formats.perfetto",
    "torch": "formats.pytorch.writer",
    "nbflight": "formats.nbflight_file",
}


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "export",
        help="write a recording as HTML, a Perfetto trace, PyTorch dumps or a .nbflight file",
        description="Write a recording, or PyTorch's dumps, in another format.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help=PATH_HELP)
    parser.add_argument(
        "--format",
        required=True,
        choices=list(_WRITERS),
        help="html: one self-contained page; perfetto: a trace for ui.perfetto.dev; "
        "torch: a folder of dumps for torchfrtrace; nbflight: one file with all ranks",
    )
    parser.add_argument(
        "-o", "--out", required=True, type=Path, help="the file to write; for torch, the folder"
    )
    parser.add_argument(
        "--redact", action="store_true", help="leave out source lines, locals and host names, for sharing"
    )
    parser.set_defaults(handler=_export)


def _export(arguments: argparse.Namespace) -> int:
    from nbflight.formats.loading import load
    from nbflight.text.escaping import printable
    from nbflight.view import terminal

    out = arguments.out
    if any(Path(path).resolve() == out.resolve() for path in arguments.paths):
        raise FlightError(f"{out} is also the input: give another path after -o")
    recording = load(*arguments.paths)
    for note in recording.job.notes:  # Such as which of a folder's recordings this is.
        print(f"Note: {printable(note)}", file=sys.stderr)
    if arguments.redact:
        from nbflight.formats.redaction import redact

        recording = redact(recording)
    try:
        with terminal.progress_bar(f"Writing {printable(out.name)}") as progress:
            import_module(f"nbflight.{_WRITERS[arguments.format]}").write(recording, out, progress)
    except OSError as error:
        raise FlightError(f"cannot write {out}: {error.strerror or error}") from None
    print(f"Wrote {out}")
    return 0
