"""Ends what a rank is running without harm: between two steps for the stop button, or at once."""
