"""A write through NumPy stands for a queued transfer, since neither changes a version when it runs."""

import torch

from nbflight.rank.pytorch.recovery.pinned import PinnedCopy


def test_only_what_a_transfer_has_changed_is_put_back():
    whole, prefetched, idle, freed = (torch.zeros(4) for _ in range(4))
    copy = PinnedCopy([whole[1:], prefetched, idle, freed])
    copy.take()
    whole.numpy()[:] = 7
    prefetched += 1
    freed.untyped_storage().resize_(0)
    assert copy.changed_by_gpu() == [whole.data_ptr()]
    copy.put_back(whole.data_ptr())
    assert (whole.tolist(), whole._version) == ([0] * 4, 0)
