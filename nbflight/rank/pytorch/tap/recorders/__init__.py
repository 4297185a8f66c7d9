"""Records operations, with one class for each way of learning when they start and end."""
