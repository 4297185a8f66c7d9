"""What a rank tells of its own program: the outline, the branches taken, and the variables."""
