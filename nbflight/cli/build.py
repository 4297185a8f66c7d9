"""``nbflight build``."""

from __future__ import annotations

import argparse
from importlib import import_module
from importlib.util import find_spec

from nbflight.errors import FlightError


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "build",
        help="compile the tap for this torch, and the plugin for NCCL",
        description="Compile the parts that make recording cheap, and that see direct calls to NCCL. "
        "The first job does this too, in the background. The results are kept in ~/.cache/nbflight.",
    )
    parser.set_defaults(handler=_build)


def _build(_arguments: argparse.Namespace) -> int:
    from nbflight.rank.nccl import plugin

    plugin.BUILD.run()
    print(f"The NCCL plugin is at {plugin.BUILD.path}", flush=True)
    if find_spec("torch") is None:
        print("There is no torch to compile the tap for.")
        return 0
    compiled = import_module("nbflight.rank.pytorch.tap.compiled")
    compiled.build().run()
    try:
        compiled.import_build()
    except ImportError as error:
        raise FlightError(f"the tap was compiled, but cannot be loaded: {error}") from None
    print(f"The tap is at {compiled.build().path}")
    return 0
