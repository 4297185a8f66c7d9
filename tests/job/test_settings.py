import dataclasses
import re
from pathlib import Path

import pytest

from nbflight import FlightError
from nbflight.job.settings import Settings, notebook_policy


def test_pytorchs_variables_keep_their_meaning():
    settings = Settings.from_environment(
        {
            "TORCH_NCCL_TRACE_BUFFER_SIZE": "500",
            "TORCH_NCCL_ENABLE_TIMING": "false",
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1500",
            "TORCH_FR_DUMP_TEMP_FILE": "/data/trace_",
        }
    )
    assert settings == Settings(buffer_size=500, timing=False, dump_deadline=1.5, dump_prefix="/data/trace_")
    assert [notebook_policy({"TORCH_NCCL_ASYNC_ERROR_HANDLING": n}) for n in "012"] == [
        "report",
        "end",
        "abort",
    ]


def test_nbflights_own_variable_wins_and_pytorchs_off_is_not_its_off():
    assert (
        Settings.from_environment({"NBFLIGHT_BUFFER_SIZE": "9", "TORCH_FR_BUFFER_SIZE": "5"}).buffer_size == 9
    )
    assert Settings.from_environment({"TORCH_FR_BUFFER_SIZE": "0"}) == Settings()


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("STALL_AFTER", "soon"),
        ("STALL_AFTER", "nan"),
        ("BUFFER_SIZE", "1"),
        ("ON_TIMEOUT", "x"),
        ("TIMING", "2"),
    ],
)
def test_a_bad_value_is_named(variable, text):
    with pytest.raises(FlightError, match=f"NBFLIGHT_{variable}='{text}'"):
        Settings.from_environment({f"NBFLIGHT_{variable}": text})


def test_every_setting_is_on_the_settings_page():
    root = Path(__file__).parents[2]
    documented = set(re.findall(r"NBFLIGHT_\w+", (root / "docs/settings.md").read_text(encoding="utf-8")))
    assert {f"NBFLIGHT_{field.name.upper()}" for field in dataclasses.fields(Settings)} <= documented
