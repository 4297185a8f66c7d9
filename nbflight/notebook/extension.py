"""``%load_ext nbflight``. It imports no torch and touches no GPU, or forked ranks could not use CUDA."""

from __future__ import annotations

import atexit
import traceback
from typing import Any

from nbflight.notebook.magics.magics import FlightMagics


def load_ipython_extension(shell: Any) -> None:
    # A profile that loads the extension into every kernel also loads it into the ranks.
    if getattr(shell, "is_rank", False) or FlightMagics.__name__ in shell.magics_manager.registry:
        return
    magics = FlightMagics(shell)
    shell.register_magics(magics)
    atexit.register(magics.close)


def unload_ipython_extension(shell: Any) -> None:
    # Many notebooks begin with %reload_ext, and running that again must not cost the ranks' variables.
    if any(frame.f_code.co_name == "reload_extension" for frame, _ in traceback.walk_stack(None)):
        return
    manager = shell.magics_manager
    magics = manager.registry.pop(FlightMagics.__name__, None)
    if magics is None:
        return
    for kind, names in magics.magics.items():
        for name in names:
            manager.magics[kind].pop(name, None)
    atexit.unregister(magics.close)
    magics.close()
