"""Intercepts and records every operation on PyTorch's process groups.

``kernels`` and ``fast_path`` intercept a call and hand it to an ``Issuer``, which has three parts:
the ``gate`` stops it during an abort, one of the ``recorders`` writes it to the ring, and the
``router`` sends it to a group that was rebuilt after an abort.
"""
