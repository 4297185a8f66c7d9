"""Files that hold a recording: one module for each format."""
