import sys
import threading

import torch

from nbflight.rank.pytorch.recovery.inventory import Inventory


def test_looking_for_models_breaks_no_tuple_that_another_thread_is_building():
    model = torch.nn.Linear(1, 1)
    found = []
    search = threading.Thread(target=lambda: found.extend(Inventory(None).modules for _ in range(3)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    search.start()
    try:
        while search.is_alive():
            assert len(tuple(number for number in range(5000))) == 5000
    finally:
        search.join()
        sys.setswitchinterval(interval)
    assert [model in modules for modules in found] == [True] * 3
