"""Finds the line at which the ranks of a finding parted. docs/causes.md explains the method.

``parting`` picks two ranks and the calls at which they differ, and ``suspects`` lists the statements that
control those calls. ``trail`` decides among them by the branches that were recorded, and ``likelihood`` by
source and variables where none were. ``wording`` says the result.
"""
