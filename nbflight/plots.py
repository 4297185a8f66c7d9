"""Plotly figures of a recording. docs/analysis.md describes each one."""

from nbflight.view.plots import bandwidth, call_sites, duration, lateness, timeline

__all__ = ["bandwidth", "call_sites", "duration", "lateness", "timeline"]
