"""Settings, read from the environment. docs/settings.md describes each one."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from nbflight.errors import FlightError
from nbflight.protocol.checks import CHECKS, Check

DUMP_FOLDER = "nbflight-dumps"
TimeoutPolicy = Literal["report", "abort", "end"]
POLICIES: tuple[TimeoutPolicy, ...] = get_args(TimeoutPolicy)
MAX_BUFFER_SIZE = 1_000_000


@dataclass(frozen=True)
class Settings:
    """Times are in seconds. The variable for each is ``NBFLIGHT_`` and its name in capitals."""

    buffer_size: int = 8192
    timing: bool = True
    trail: bool = True
    compiled: bool = True
    check_values: bool | None = None  # None leaves it to the kind of job.
    skip_checks: str = ""  # Their names, with commas between them.
    stall_after: float = 5.0
    watchdog_interval: float = 0.1
    poll_interval: float = 0.1
    gil_after: float = 0.3
    monitoring: bool = True
    heartbeat_timeout: float = 480.0
    on_fault: Literal["stop", "report"] = "stop"
    on_timeout: TimeoutPolicy = "report"
    on_finding: str = ""
    dump_on_timeout: bool = True
    dump_deadline: float = 2.0
    dump_prefix: str = f"{DUMP_FOLDER}/"
    pipe: str = ""
    desync_report: bool = False
    abort_wait: float = 10.0
    rescue_wait: float = 120.0

    def value_checks(self, by_default: bool) -> tuple[Check, ...]:
        is_on = by_default if self.check_values is None else self.check_values
        return tuple(check for check in CHECKS if is_on and check not in self.skip_checks.split(","))

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Settings:
        values = {}
        for name, (parse, aliases) in _VARIABLES.items():
            for variable, read in {f"NBFLIGHT_{name.upper()}": parse, **aliases}.items():
                text = environment.get(variable, "").strip()
                try:
                    value = read(text) if text else None
                except ValueError as error:
                    raise FlightError(f"{variable}={text!r} cannot be used: {error}") from None
                if value is not None:
                    values[name] = value
                    break
        return cls(**values)


def seconds(text: str) -> float:
    value = float(text)
    if not 0 < value < math.inf:
        raise ValueError("expected a time above 0")
    return value


def _milliseconds(text: str) -> float:
    return seconds(text) / 1000


def _size(text: str) -> int:
    if not 2 <= int(text) <= MAX_BUFFER_SIZE:
        raise ValueError(f"expected 2 to {MAX_BUFFER_SIZE:,} operations")
    return int(text)


def _torch_size(text: str) -> int | None:
    """0 switches off PyTorch's own recorder, which says nothing about this one."""
    return min(max(int(text), 2), MAX_BUFFER_SIZE) if int(text) > 0 else None


def _one_of(choices: Mapping[str, object]) -> Callable[[str], object]:
    def parse(text: str) -> object:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return choices[text.lower()]

    return parse


def _checks(text: str) -> str:
    parse = _one_of({name: name for name in CHECKS})
    return ",".join(str(parse(name)) for name in text.replace(",", " ").split())


_switch = _one_of(
    dict.fromkeys(("1", "y", "yes", "t", "true", "on"), True)
    | dict.fromkeys(("0", "n", "no", "f", "false", "off"), False)
)
_Parser = Callable[[str], Any]
_VARIABLES: dict[str, tuple[_Parser, dict[str, _Parser]]] = {
    "buffer_size": (
        _size,
        {"TORCH_FR_BUFFER_SIZE": _torch_size, "TORCH_NCCL_TRACE_BUFFER_SIZE": _torch_size},
    ),
    "timing": (_switch, {"TORCH_NCCL_ENABLE_TIMING": _switch}),
    "trail": (_switch, {}),
    "compiled": (_switch, {}),
    "check_values": (_switch, {}),
    "skip_checks": (_checks, {}),
    "stall_after": (seconds, {}),
    "watchdog_interval": (seconds, {}),
    "poll_interval": (seconds, {"TORCH_NCCL_COORD_CHECK_MILSEC": _milliseconds}),
    "gil_after": (seconds, {}),
    "monitoring": (_switch, {"TORCH_NCCL_ENABLE_MONITORING": _switch}),
    "heartbeat_timeout": (seconds, {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": seconds}),
    "on_fault": (_one_of({"stop": "stop", "report": "report"}), {}),
    "on_timeout": (_one_of({policy: policy for policy in POLICIES}), {}),
    "on_finding": (str, {}),
    "dump_on_timeout": (_switch, {"TORCH_NCCL_DUMP_ON_TIMEOUT": _switch}),
    "dump_deadline": (seconds, {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": _milliseconds}),
    "dump_prefix": (str, {"TORCH_FR_DUMP_TEMP_FILE": str, "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": str}),
    "pipe": (str, {"TORCH_NCCL_DEBUG_INFO_PIPE_FILE": str}),
    "desync_report": (_switch, {"TORCH_NCCL_DESYNC_DEBUG": _switch}),
    "abort_wait": (seconds, {}),
    "rescue_wait": (seconds, {}),
}


def notebook_policy(environment: Mapping[str, str] = os.environ) -> TimeoutPolicy:
    """The timeout policy of a notebook's ranks, where nbflight takes over PyTorch's error handling."""
    if environment.get("NBFLIGHT_ON_TIMEOUT"):
        return Settings.from_environment(environment).on_timeout
    handling = environment.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "")
    policies: dict[str, TimeoutPolicy] = {"1": "end", "2": "abort", "3": "end"}
    return policies.get(handling, "report")
