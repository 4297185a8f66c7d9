"""A running job as every process sees it: its folder, settings and kind, and its monitor's client."""
