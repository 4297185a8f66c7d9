"""Signals in a loop that does little but switch PyTorch's modes, and in imports."""

import importlib
import random
import signal
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

from nbflight.rank.stop.interrupter import Interrupter


class Interrupted(BaseException):
    pass


@pytest.fixture
def interrupt_after():
    """Counts the process's CPU time, since pytest-timeout has the other timer."""
    interrupter = Interrupter(lambda frame: None)
    before = signal.signal(signal.SIGPROF, lambda _, frame: interrupter.interrupt(frame, Interrupted))
    yield lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)


@torch.no_grad()
def decorated():
    with torch.enable_grad():
        pass


def switch_for_ever(model):
    while True:
        with torch.no_grad(), torch.autocast("cpu"):
            with torch.inference_mode():
                pass
            with torch.nn.parallel.DistributedDataParallel.no_sync(model):
                pass
        decorated()


def test_no_mode_is_left_on(interrupt_after):
    chance, tracer = random.Random(0), sys.gettrace()
    model = SimpleNamespace(require_backward_grad_sync=True)
    with torch.enable_grad():  # It keeps a failure from other tests.
        for _ in range(100):
            with suppress(Interrupted):
                interrupt_after(chance.uniform(0.001, 0.002))
                switch_for_ever(model)
            assert (torch.is_grad_enabled(), model.require_backward_grad_sync) == (True, True)
            assert (torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()) == (False, False)
    assert sys.gettrace() is tracer


def test_a_block_that_the_program_never_gets_into_is_still_interrupted(interrupt_after):
    class Spinning:
        def __enter__(self):
            interrupt_after(0.001)
            while True:
                pass

        def __exit__(self, *_):
            pass

    with pytest.raises(Interrupted), Spinning():
        pass


@pytest.mark.usefixtures("interrupt_after")
@pytest.mark.parametrize(("folder", "is_finished"), [("site-packages", True), ("project", False)])
def test_a_librarys_import_is_finished_first_and_the_users_is_not(tmp_path, monkeypatch, folder, is_finished):
    (package := tmp_path / folder / "slow_package").mkdir(parents=True)
    (package / "__init__.py").write_text("from . import part")
    (package / "part.py").write_text("import signal\nsignal.raise_signal(signal.SIGPROF)")
    monkeypatch.syspath_prepend(package.parent)
    with pytest.raises(Interrupted):
        importlib.import_module("slow_package")
    imported = [sys.modules.pop(name, None) is not None for name in ("slow_package", "slow_package.part")]
    assert imported == [is_finished] * 2
