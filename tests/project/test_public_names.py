"""The names that the manual shows. Programs use them, so they stay."""

import inspect
from importlib import import_module
from importlib.metadata import entry_points

import pytest

import nbflight
from nbflight.recording.model import Recording

NAMES = {
    "nbflight": "Aborted FlightError load record register_dump_writer load_ipython_extension",
    "nbflight.plots": "timeline lateness duration bandwidth call_sites",
    "nbflight.server": "_load_jupyter_server_extension",
}


@pytest.mark.parametrize("module", NAMES)
def test_modules_have_their_documented_names(module):
    assert [name for name in NAMES[module].split() if not hasattr(import_module(module), name)] == []


def test_a_recording_has_its_documented_members():
    assert {"world_size", "diagnose", "to_pandas"} <= set(dir(Recording))


def test_record_takes_no_argument_and_except_exception_does_not_swallow_an_abort():
    inspect.signature(nbflight.record).bind()
    assert not issubclass(nbflight.Aborted, Exception)


def test_the_command_is_installed():
    (command,) = entry_points(group="console_scripts", name="nbflight")
    assert callable(command.load())
