"""``nbflight exec`` and ``nbflight run``, which start a command and record its ranks."""
