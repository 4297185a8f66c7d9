"""The ring file: one rank writes it, and other processes read it without the rank's help."""
