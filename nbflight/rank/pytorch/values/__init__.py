"""Takes fingerprints of batches, gradients and weights, for the monitor to compare.

``checks`` has the hooks. They lead to ``passes`` and ``steps``, which take ``readings`` on the device and
never wait for them. The watchdog turns those that have arrived into rows of the ``history``.
"""
