"""Wording that all parts share."""
