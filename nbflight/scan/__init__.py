"""Processes that nobody recorded, as a recording. It only reads them: none is paused or signalled."""
