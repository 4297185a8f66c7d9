"""Where nbflight puts its stand-ins for CuPy's names. A made-up CuPy does, so this needs no GPU."""

import sys
from types import ModuleType

from nbflight.rank.cupy.communicator import Communicator
from nbflight.rank.cupy.setup import Setup


def test_names_that_were_imported_earlier_are_replaced_and_put_back(monkeypatch):
    def module(name, **names):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(names)
        return sys.modules[name]

    real, start, end = type("NcclCommunicator", (), {}), lambda: None, lambda: None
    names = {"NcclCommunicator": real, "groupStart": start, "groupEnd": end}
    library = module("cupy_backends.cuda.libs.nccl", **names)
    nccl = module("cupy.cuda.nccl", available=True, **names)
    arrays = module("cupyx.distributed.array._data_transfer", _Communicator=real)
    program = module("trainer", begin=start, groupEnd=end)
    monkeypatch.setattr(Communicator, "setup", None, raising=False)

    setup = Setup(lambda *_: None)
    assert nccl.NcclCommunicator is arrays._Communicator is Communicator
    assert (program.begin.__wrapped__, program.groupEnd.__wrapped__) == (start, end)
    assert library.NcclCommunicator is real
    setup.remove()
    assert nccl.NcclCommunicator is arrays._Communicator is real
    assert (program.begin, program.groupEnd) == (start, end)
