"""The threads that watch a rank from inside."""
