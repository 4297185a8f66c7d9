"""The ranks on the monitor's own host: their rings, processes and pipes."""
