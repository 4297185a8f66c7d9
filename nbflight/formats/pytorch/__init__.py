"""Reads and writes the dumps of PyTorch's own Flight Recorder."""
