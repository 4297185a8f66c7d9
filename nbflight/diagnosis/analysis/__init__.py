"""What the rules build on: matched operations, stream order, and who waits for whom."""
