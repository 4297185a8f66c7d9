"""``nbflight scan``."""

from __future__ import annotations

import argparse
import socket
import sys
from pathlib import Path

from nbflight.cli import fail_on
from nbflight.cli.analyze import print_verdict


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "scan",
        help="explain a job that is hanging now, and was started without nbflight",
        description="Sample the stacks of your ranks on this host, and give a verdict. The job is only read.",
        epilog=fail_on.EPILOG,
    )
    parser.add_argument(
        "pids", nargs="*", type=int, metavar="PID", help="ranks, or their launcher (default: the only job)"
    )
    parser.add_argument("--json", action="store_true", help="print the diagnosis as one JSON object")
    parser.add_argument(
        "-o", "--out", metavar="PATH", help="also save the scan to this .nbflight file or folder"
    )
    parser.add_argument(
        "--ask-for-dumps", action="store_true", help="have PyTorch's own recorder dump, through its pipe"
    )
    parser.set_defaults(handler=_scan)


def _scan(arguments: argparse.Namespace) -> int:
    from nbflight.formats import nbflight_file
    from nbflight.scan.scanner import scan

    recording = scan(arguments.pids, arguments.ask_for_dumps)
    status = print_verdict(recording, arguments.json, None)
    if arguments.out:
        path = Path(arguments.out).expanduser()
        if path.is_dir() or arguments.out.endswith("/"):
            path /= f"scan-{recording.job.id}-{socket.gethostname()}{nbflight_file.SUFFIX}"
        nbflight_file.write(recording, path)
        print(f"nbflight: The scan is saved to {path}", file=sys.stderr)
    return status
