"""Finds the line that calls a DDP model's layers without its wrapper, once its gradients have shown that."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from nbflight.rank import stacks
from nbflight.rank.insight.frame_variables import variables
from nbflight.rank.pytorch.private import models
from nbflight.rank.pytorch.values.parameters import ParameterSet


class BypassSearch:
    """It watches the next forward pass, and only that one, since a global hook slows every module."""

    def __init__(self) -> None:
        self._hooks: list[Any] = []

    def begin(self, wrapper: Any, parameters: ParameterSet) -> None:
        if parameters.was_searched or models.has_compiled():  # A new hook would have it compiled again.
            return
        parameters.was_searched = True
        inner = set(map(id, wrapper.module.modules()))
        wrapper_id = id(wrapper)

        def note(module: Any, _: Any) -> None:
            if torch.compiler.is_compiling() or id(module) not in inner or not torch.is_grad_enabled():
                return
            for frame in stacks.outwards(sys._getframe(1)):
                owner = id(variables(frame).get("self")) if "self" in frame.f_code.co_varnames else None
                if owner == wrapper_id or parameters.bypass[0]:
                    return
                if stacks.is_users(frame.f_code) and owner not in inner:
                    parameters.bypass = stacks.describe_line(frame.f_code, frame.f_lineno or 0)

        self._hooks.append(register_module_forward_pre_hook(note))

    def end(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
