"""Finds out whether this build of torch can run on a GPU, by trying."""

from __future__ import annotations

import torch


def why_unusable(index: int) -> str:
    """Empty if a kernel has run on it. A GPU that is only full raises."""
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device="cuda").add_(1).item()
    except Exception as error:
        if "out of memory" in str(error) or "busy or unavailable" in str(error):
            raise
        return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return ""
