"""What a cell shows of its ranks' output and errors, and of the monitor's findings."""
