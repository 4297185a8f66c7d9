"""Magics, rank kernels and the widget. The only part of nbflight that imports IPython."""
