"""The link over which other hosts' monitors send their rings to the one beside rank 0."""
