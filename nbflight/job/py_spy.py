"""Finds py-spy, which is installed beside this Python."""

from __future__ import annotations

import os
import shutil
import sysconfig


def find_py_spy() -> str | None:
    return shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
